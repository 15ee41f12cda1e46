"""Diagnose breast tumours from 30 measurements, with 20% of the rows held out.

Usage: python breast_cancer.py
"""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg.plot import SigmoidDisplay

data = load_breast_cancer()
X, y = data.data, data.target_names[data.target]
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)

model = make_pipeline(StandardScaler(), TorchLogisticClassifier()).fit(X_train, y_train)
print(f"Test accuracy: {model.score(X_test, y_test):.1%}")

SigmoidDisplay.from_estimator(model, X_test, y_test).figure_.savefig("breast_cancer.png")
print("Saved breast_cancer.png")
