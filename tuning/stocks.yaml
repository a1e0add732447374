# One stock has about 30 moves on the dev dates, so expect the best trial to be mostly luck.
recipe: ../jobs/stocks-mixed.yaml
trials: 12
search:
  inner.lr: {loguniform: [1e-3, 0.5]}
  inner.steps: {choice: [1, 3, 5]}
  outer.lr: {loguniform: [1e-4, 1e-2]}
  stock.lag: {choice: [3, 5, 10]}
