"""Test whether a model's accuracy could be chance, by refitting it to 999 shuffled targets."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from skl_torch_logreg import LogisticRegression, fit_many

data = load_breast_cancer()
is_weak = np.isin(data.feature_names, ["mean symmetry", "texture error", "smoothness error"])
X, y = scale(data.data[:, is_weak]), data.target
train, test = train_test_split(np.arange(len(y)), random_state=0)

# The first row holds the real labels.
rng = np.random.default_rng(0)
targets = np.stack([y, *(rng.permutation(y) for _ in range(999))])
models = fit_many(LogisticRegression(), X[train], targets[:, train])

predictions = np.stack([model.predict(X[test]) for model in models])
accuracies = (predictions == targets[:, test]).mean(axis=1)
print(f"Test accuracy: {accuracies[0]:.1%}")
print(f"With shuffled labels: {accuracies[1:].mean():.1%}")
print(f"p-value: {np.mean(accuracies >= accuracies[0]):.3f}")
