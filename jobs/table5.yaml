# The paper's meta-training for its Table 5, which then adapts to Financial PhraseBank.
# `python benchmarks/paper.py 5` runs it and makes the table.
encoder: google-bert/bert-base-uncased
pooling: cls
algorithm: maml
tasks: [{corpus: glue/mnli}, {corpus: glue/qqp}, {corpus: glue/sst2}, {corpus: glue/qnli}]
exclude: [{corpus: phrasebank}]
inner: {lr: 5e-5, steps: 3, batch_size: 32}
outer: {lr: 5e-5, epochs: 5, warmup: 0.1, clip_norm: 1}
