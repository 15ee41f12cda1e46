"""The same grid search with scikit-learn's LogisticRegression and with this package's.

Usage: python grid_search.py
"""

import time

from sklearn import linear_model
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skl_torch_logreg

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)
grid = {"logisticregression__alpha": [100, 10, 1, 0.1, 0.01]}
searches = {
    name: GridSearchCV(make_pipeline(StandardScaler(), model), grid, scoring="neg_log_loss")
    for name, model in [
        ("scikit-learn", linear_model.LogisticRegression()),
        ("skl-torch-logreg", skl_torch_logreg.LogisticRegression()),  # the only change
    ]
}


def seconds_to_fit(search):
    started = time.perf_counter()
    search.fit(X_train, y_train)
    return time.perf_counter() - started


# The first round loads code, so it is not counted. The two then take turns.
rounds = [{name: seconds_to_fit(search) for name, search in searches.items()} for _ in range(4)]

print(f"Breast cancer: {len(X_train)} rows, {X.shape[1]} features, 5 values of alpha, 5 folds")
print(f"{'':18}{'best alpha':>10}{'CV log loss':>13}{'test accuracy':>15}{'search time':>13}")
for name, search in searches.items():
    best_alpha = search.best_params_["logisticregression__alpha"]
    accuracy = search.best_estimator_.score(X_test, y_test)
    seconds = min(times[name] for times in rounds[1:])
    print(
        f"{name:18}{best_alpha:>10g}{-search.best_score_:>13.4f}{accuracy:>15.1%}{seconds:>11.3f} s"
    )
print("Each time is the best of three after a warm-up, and includes scaling and scoring.")
