# Every StockNet stock as a task, on the training dates.
model: stock
algorithm: maml
tasks: [{corpus: stocknet}]
inner: {lr: 0.1, steps: 3, batch_size: 16}
outer: {lr: 1e-3, epochs: 3, tasks_per_step: 8}
