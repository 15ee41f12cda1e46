"""Find the features that a lasso keeps on most random halves of the rows.

This is Meinshausen and Bühlmann's stability selection. Only the first five of the 500 simulated
features matter.
"""

import numpy as np

from skl_torch_logreg import LogisticRegression, fit_many

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 500))
y = X[:, :5].sum(axis=1) + rng.logistic(size=400) > 0

lasso = LogisticRegression(alpha=12.5, l1_ratio=1)
print(f"Kept by one fit: {np.count_nonzero(lasso.fit(X, y).coef_)}")

# A weight of zero leaves a row out.
halves = rng.permuted(np.tile(np.arange(400) % 2, (200, 1)), axis=1)
models = fit_many(lasso, X, y, sample_weight=halves)
frequencies = np.mean([model.coef_[0] != 0 for model in models], axis=0)
print(f"Kept in 70% of the halves: {np.flatnonzero(frequencies >= 0.7).tolist()}")
