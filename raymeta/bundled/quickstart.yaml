# A first run of about a minute. The sentences beside this file are model-written and
# model-labelled: they show the commands at work, and say nothing about quality.
encoder: sentence-transformers/all-MiniLM-L6-v2
algorithm: maml
tasks:
  - {path: news.csv, group_by: desk, validation_groups: [retail]}
inner: {lr: 1e-3, steps: 2, batch_size: 6}
outer: {lr: 2e-4, steps: 30, tasks_per_step: 2}
evaluation: {times: 3}
workers: 2
