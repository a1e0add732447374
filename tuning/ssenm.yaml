recipe: ../jobs/ssenm-transfer.yaml
trials: 16
search:
  mixup_alpha: {uniform: [0.1, 2]}
  inner.lr: {loguniform: [1e-5, 3e-3]}
  outer.lr: {loguniform: [5e-5, 1e-3]}
