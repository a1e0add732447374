# The paper's Tech group. The stocks after ORCL are the sector's most-tweeted others.
model: stock
algorithm: maml
tasks: [{corpus: stocknet, tickers: [GOOG, MSFT, FB, T, CHL, ORCL, INTC, VZ]}]
validation: [{corpus: stocknet, tickers: [CSCO]}]
inner: {lr: 0.1, steps: 3, batch_size: 16}
outer: {lr: 1e-3, epochs: 10}
