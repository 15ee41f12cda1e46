"""Screen by one measurement whose classes overlap, and lower the threshold to miss fewer cases.

Usage: python screening_test.py
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import confusion_matrix, make_scorer
from sklearn.model_selection import TunedThresholdClassifierCV, train_test_split

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg.plot import SigmoidDisplay

COST_OF_A_MISS = 5  # in false alarms

data = load_breast_cancer(as_frame=True)
X, y = data.data[["mean radius"]], data.target_names[data.target]
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, stratify=y, random_state=0)


def count_errors(y_true, y_pred):
    (_, false_alarms), (misses, _) = confusion_matrix(y_true, y_pred)
    return misses, false_alarms


def cost(y_true, y_pred):
    misses, false_alarms = count_errors(y_true, y_pred)
    return COST_OF_A_MISS * misses + false_alarms


scorer = make_scorer(cost, greater_is_better=False)
models = {
    "Default": TorchLogisticClassifier(),
    "Tuned": TunedThresholdClassifierCV(TorchLogisticClassifier(), scoring=scorer),
}
figure, axes = plt.subplots(2, figsize=(7, 7), layout="constrained")
for ax, (name, model) in zip(axes, models.items(), strict=True):
    model.fit(X_train, y_train)
    misses, false_alarms = count_errors(y_test, model.predict(X_test))
    display = SigmoidDisplay.from_estimator(model, X_test, y_test, ax=ax)
    ax.set_title(f"{name} threshold")
    print(f"{name} threshold: {display.threshold:.2f}")
    print(f"{name} false negatives: {misses}")
    print(f"{name} false positives: {false_alarms}")

figure.savefig("screening_test.png")
print("Saved screening_test.png")
