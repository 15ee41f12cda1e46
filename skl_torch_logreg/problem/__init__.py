"""Conversion of validated input to an objective, and of its solution to a model."""
