"""The quadratic subproblems of fits with a lasso term or bounds."""
