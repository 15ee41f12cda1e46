"""Score German credit applicants, and read the model's coefficient table.

Usage: python credit_scoring.py [german_credit.csv]
"""

from _tables import load_table
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from skl_torch_logreg import Formula, TorchLogisticClassifier, summarize
from skl_torch_logreg.metrics import ks_statistic, somers_d
from skl_torch_logreg.plot import OddsRatioDisplay

X, y = load_table(__doc__, "credit-g", version=1, target="class", numeric=["duration", "age"])
y = y.astype(str).replace({"1": "good", "2": "bad"})  # UCI's codes, as OpenML spells them
is_bad = y == "bad"
X_train, X_test, y_train, y_test = train_test_split(X, is_bad, stratify=is_bad, random_state=0)

formula = Formula("checking_status + credit_history + employment + duration + bs(age, df=3)")
model = make_pipeline(formula, TorchLogisticClassifier(alpha=0)).fit(X_train, y_train)

summary = summarize(model, X_train, y_train)
print("Class True is a bad risk.", summary, summary.term_tests(), sep="\n\n")
scores = model.decision_function(X_test)
print(f"\nHeld-out Gini: {somers_d(y_test, scores):.3f}, KS: {ks_statistic(y_test, scores):.3f}")

terms = ["checking_status", "credit_history", "employment", "duration"]
OddsRatioDisplay.from_summary(summary, terms=terms).figure_.savefig("credit_scoring.png")
print("Saved credit_scoring.png")
