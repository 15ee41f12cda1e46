"""Bootstrap intervals for odds ratios, from 2,000 fits in one call."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

from skl_torch_logreg import LogisticRegression, fit_many

data = load_breast_cancer()
X, y, names = scale(data.data[:, :5]), data.target == 0, data.feature_names[:5]

# A bootstrap sample is a count for each row, so no copy of X is needed.
counts = np.random.default_rng(0).multinomial(len(y), np.full(len(y), 1 / len(y)), size=2000)
models = fit_many(LogisticRegression(), X, y, sample_weight=counts)

estimates = np.exp(LogisticRegression().fit(X, y).coef_[0])
lows, highs = np.exp(np.percentile([model.coef_[0] for model in models], [2.5, 97.5], axis=0))
print("Odds ratio of malignancy for one standard deviation, with its 95% interval")
for name, estimate, low, high in zip(names, estimates, lows, highs, strict=True):
    print(f"{name}: {estimate:.2f} ({low:.2f} to {high:.2f})")
