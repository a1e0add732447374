# The paper's rates and steps with a two-layer BERT, on GLUE's single-sentence tasks. The held-out
# tasks are financial sentiment.
encoder: google/bert_uncased_L-2_H-128_A-2
tasks:
  - {corpus: glue/sst2}
  - {corpus: glue/cola}
validation:
  - {corpus: semeval/headlines, split: train}
  - {corpus: semeval/microblogs, split: train}
inner: {lr: 5e-5, steps: 3, batch_size: 32}
outer: {lr: 5e-5, steps: 120, tasks_per_step: 2}
evaluation: {times: 3, episodes: 8}
