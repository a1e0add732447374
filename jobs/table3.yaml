# The paper's meta-training for its Table 3, which then adapts to CoLA, MRPC, STS-B and RTE.
# `python benchmarks/paper.py 3` runs it and makes the table.
encoder: google-bert/bert-base-uncased
pooling: cls
algorithm: maml
tasks: [{corpus: glue/mnli}, {corpus: glue/qqp}, {corpus: glue/sst2}, {corpus: glue/qnli}]
exclude: [{corpus: glue/cola}, {corpus: glue/mrpc}, {corpus: glue/stsb}, {corpus: glue/rte}]
inner: {lr: 5e-5, steps: 3, batch_size: 32}
outer: {lr: 5e-5, epochs: 5, warmup: 0.1, clip_norm: 1}
