"""Models and baselines on the same draws of a table."""
