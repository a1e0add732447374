algorithm: maml
inner:
  lr: 5e-05
  steps: 3
  batch_size: 32
  learn_lr: false
  recompute: auto
outer:
  lr: 0.01
  steps: 2
  tasks_per_step: 4
  warmup: 0.1
  clip_norm: 1.0
  rates_lr: 0.02
temperature: 1.0
evaluation:
  times: 5
  episodes: 4
  support_rows: 32
  query_rows: 128
  seed: 0
checkpoints:
  every_steps: 1
  keep: 2
workers: 1
gpus_per_worker: auto
precision: auto
transport: object_store
deadline_seconds: auto
seed: 0
