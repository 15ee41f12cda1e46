"""Sampling designs, and the model-based, sandwich and quasi-likelihood covariances."""
