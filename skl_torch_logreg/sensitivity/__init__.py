"""Derivatives of the optimum: systems in its Hessian, and the effect of deleting rows."""
