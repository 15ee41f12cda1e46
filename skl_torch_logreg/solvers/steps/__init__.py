"""Search direction methods. The driver, not the step, tests for convergence."""
