"""A fitted estimator's likelihood, its identified parameters, and the terms of its table."""
