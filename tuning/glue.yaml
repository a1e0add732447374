# The rates, the inner steps and mixup, for MAML over GLUE with MiniLM.
recipe: ../jobs/glue.yaml
set: {workers: auto}
trials: 20
search:
  inner.lr: {loguniform: [1e-5, 1e-1]}
  inner.steps: {choice: [1, 3, 5]}
  outer.lr: {loguniform: [1e-5, 1e-3]}
  mixup_alpha: {uniform: [0, 2]}
