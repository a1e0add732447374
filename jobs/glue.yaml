# Exact second-order MAML over the GLUE sets, cut to about 20 minutes on 2 cores.
# The paper's run is: encoder=google-bert/bert-base-uncased pooling=cls temperature=1
#   inner.lr=5e-5 inner.batch_size=32 outer.lr=5e-5 outer.epochs=5
encoder: sentence-transformers/all-MiniLM-L6-v2
algorithm: maml
tasks:
  - {corpus: glue/sst2}
  - {corpus: glue/cola}
  - {corpus: glue/mrpc}
  - {corpus: glue/rte}
  - {corpus: glue/stsb}
validation:
  - {corpus: phrasebank, split: dev}
inner: {lr: 1e-3, steps: 3, batch_size: 16}
outer: {lr: 2e-4, steps: 300, tasks_per_step: 4}
workers: 2
seed: 0
