# The same search with a two-layer BERT, cut to about 5 minutes on 2 cores. Its recipe has the
# paper's rates and steps, so that `raymeta train` on it is the baseline.
recipe: ../jobs/glue-tiny.yaml
trials: 12
search:
  inner.lr: {loguniform: [1e-5, 1e-1]}
  inner.steps: {choice: [1, 3, 5]}
  outer.lr: {loguniform: [1e-5, 1e-2]}
  mixup_alpha: {uniform: [0, 2]}
