"""Standard errors, intervals, tests and diagnostics for a fitted model."""
