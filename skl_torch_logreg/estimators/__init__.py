"""The scikit-learn estimators, and what turns their input into a problem for the solvers."""
