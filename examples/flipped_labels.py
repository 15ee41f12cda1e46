"""Flip 20 labels of the breast cancer data, and find them by their leave-one-out log loss.

Usage: python flipped_labels.py
"""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import TorchLogisticClassifier, compute_influence

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
is_flipped = X.index.isin(np.random.default_rng(0).choice(X.index, 20, replace=False))
y = y.mask(is_flipped, 1 - y)

model = make_pipeline(StandardScaler(), TorchLogisticClassifier()).fit(X, y)
influence = compute_influence(model, X, y).assign(is_flipped=is_flipped)
suspects = influence.nlargest(20, "loo_log_loss")
print(suspects.head().round(3).to_string())
print(f"Flipped labels among the 20 largest losses of {len(y)}: {suspects.is_flipped.sum()}")
