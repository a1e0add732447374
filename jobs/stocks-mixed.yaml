# The paper's Mixed group. One stock from each sector but AAPL's.
model: stock
algorithm: maml
tasks: [{corpus: stocknet, tickers: [CELG, PCLN, JPM, GE, FB, XOM, D, IEP]}]
validation: [{corpus: stocknet, tickers: [AAPL]}]
inner: {lr: 0.1, steps: 3, batch_size: 16}
outer: {lr: 1e-3, epochs: 10}
