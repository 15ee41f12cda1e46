"""Mini-batch training and streams, on the objective that the exact solvers minimise."""
