"""The steps of a Pipeline before its estimator: validating them, and tracing the features."""
