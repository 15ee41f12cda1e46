"""Minimisation of an objective: the driver loop, step methods and preconditioners."""
