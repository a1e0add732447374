"""The inner loop, the algorithms and the outer update. Needs only torch and higher."""
