"""Model formulas: the transformation of a data frame into a numeric design matrix."""
