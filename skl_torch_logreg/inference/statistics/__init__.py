"""Statistics and tests that need the training rows, so `summarize` computes them eagerly."""
