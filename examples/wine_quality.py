"""Predict the grade of a white wine as an ordinal target: one coefficient for each feature.

Usage: python wine_quality.py [winequality_white.csv]
"""

import numpy as np
from _tables import load_table
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import TorchOrdinalClassifier

X, y = load_table(__doc__, "wine-quality-white", version=1, target="quality")
y = y.astype(int)  # numbers carry their own order
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=0)

model = make_pipeline(StandardScaler(), TorchOrdinalClassifier()).fit(X_train, y_train)
predicted = model.predict(X_test)
errors = np.abs(predicted - y_test)
print(f"Test accuracy: {np.mean(errors == 0):.1%}")
print(f"Within one grade: {np.mean(errors <= 1):.1%}")
print(f"Mean absolute error: {errors.mean():.3f}")
print(f"Mean absolute error of the median grade: {np.abs(y_train.median() - y_test).mean():.3f}")

print("Odds ratio of a higher grade, per standard deviation")
for coef, name in sorted(zip(model[-1].coef_, X.columns, strict=True), reverse=True):
    print(f"  {name:22}{np.exp(coef):.2f}")

ConfusionMatrixDisplay.from_predictions(y_test, predicted).figure_.savefig("wine_quality.png")
print("Saved wine_quality.png")
