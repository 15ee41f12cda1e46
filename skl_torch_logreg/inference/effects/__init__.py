"""Marginal effects and odds ratios for raw rows. Importing the entry points imports pandas."""
