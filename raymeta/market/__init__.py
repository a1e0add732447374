"""Posts and prices to days, samples and tasks; and how their predictions are judged."""
