"""Products with X, and sums over its rows, on any device."""
