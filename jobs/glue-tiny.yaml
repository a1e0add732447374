# The paper's source tasks, rates and steps with a two-layer BERT, held out on related tasks.
encoder: google/bert_uncased_L-2_H-128_A-2
tasks:
  - {corpus: glue/mnli}
  - {corpus: glue/qqp}
  - {corpus: glue/sst2, rows: 9000}
  - {corpus: glue/qnli}
validation:
  - {corpus: glue/stsb, split: train}
  - {corpus: glue/mrpc, split: train}
  - {corpus: glue/rte, split: train}
inner: {lr: 5e-5, steps: 3, batch_size: 16}
outer: {lr: 5e-5, steps: 90, tasks_per_step: 4}
evaluation: {times: 3, episodes: 8}
