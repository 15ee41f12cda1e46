"""Predict who earns over 50,000 dollars, from numeric and categorical census columns.

Usage: python adult_income.py [adult.csv]
"""

from _tables import load_table
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.metrics import RocCurveDisplay
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg.metrics import concordance, ks_statistic

NUMERIC = ["age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week"]

X, y = load_table(__doc__, "adult", version=2, target="income", numeric=NUMERIC)
# The standard split: 32,561 rows to train on, and the last third to test.
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=1 / 3, shuffle=False)

# A missing answer, "?" in the file, becomes a category of its own, so that no row is dropped.
columns = make_column_transformer(
    (StandardScaler(), make_column_selector(dtype_include="number")),
    remainder=OneHotEncoder(handle_unknown="ignore"),
)
model = make_pipeline(columns, TorchLogisticClassifier()).fit(X_train, y_train)

scores = model.decision_function(X_test)
pairs = concordance(y_test, scores)
print(f"Rows with a missing answer: {X.isna().any(axis=1).sum():,} of {len(X):,}")
print(f"Test accuracy: {model.score(X_test, y_test):.1%}")
print(f"KS statistic: {ks_statistic(y_test, scores):.3f}")
print(f"Concordant pairs: {pairs.concordant:.1%}")
print(f"Discordant pairs: {pairs.discordant:.1%}")
print(f"Tied pairs: {pairs.tied:.1%}")
print(f"Somers' D: {pairs.somers_d:.3f}")

RocCurveDisplay.from_estimator(model, X_test, y_test, name="income").figure_.savefig(
    "adult_income.png"
)
print("Saved adult_income.png")
