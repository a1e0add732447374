"""Files and corpora become rows, rows become tokens, and tokens become tasks."""
