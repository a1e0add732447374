# The paper's meta-training for its Table 4, which then adapts to SNLI and SciTail.
# `python benchmarks/paper.py 4` runs it and makes the table.
encoder: google-bert/bert-base-uncased
pooling: cls
algorithm: maml
tasks: [{corpus: glue/mnli}, {corpus: glue/qqp}, {corpus: glue/sst2}, {corpus: glue/qnli}]
exclude: [{corpus: snli}, {corpus: scitail}]
inner: {lr: 5e-5, steps: 3, batch_size: 32}
outer: {lr: 5e-5, epochs: 5, warmup: 0.1, clip_norm: 1}
