# The paper's Consumer group. The stocks after PEP are the sector's most-tweeted others.
model: stock
algorithm: maml
tasks: [{corpus: stocknet, tickers: [PG, BUD, KO, PM, TM, PEP, MO, UN]}]
validation: [{corpus: stocknet, tickers: [AAPL]}]
inner: {lr: 0.1, steps: 3, batch_size: 16}
outer: {lr: 1e-3, epochs: 10}
