"""Pages for people: reports, their charts, and model cards."""
