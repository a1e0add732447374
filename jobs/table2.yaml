# The paper's meta-training for its Table 2, which then adapts to the four source tasks.
# `python benchmarks/paper.py 2` runs it and makes the table.
encoder: google-bert/bert-base-uncased
pooling: cls
algorithm: maml
tasks: [{corpus: glue/mnli}, {corpus: glue/qqp}, {corpus: glue/sst2}, {corpus: glue/qnli}]
exclude: [{corpus: glue/mnli, split: dev}, {corpus: glue/qqp, split: dev}, {corpus: glue/sst2, split: dev},
          {corpus: glue/qnli, split: dev}]
inner: {lr: 5e-5, steps: 3, batch_size: 32}
outer: {lr: 5e-5, epochs: 5, warmup: 0.1, clip_norm: 1}
