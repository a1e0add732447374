# The paper's Services group. The stocks after CMCSA are the sector's most-tweeted others.
model: stock
algorithm: maml
tasks: [{corpus: stocknet, tickers: [AMZN, BABA, WMT, CMCSA, PCLN, DIS, HD, UPS]}]
validation: [{corpus: stocknet, tickers: [MCD]}]
inner: {lr: 0.1, steps: 3, batch_size: 16}
outer: {lr: 1e-3, epochs: 10}
