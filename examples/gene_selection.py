"""Pick the few genes, out of 7,129, that tell two kinds of leukemia apart, with the L1 penalty.

Usage: python gene_selection.py [golub_leukemia.csv]
"""

import numpy as np
from _tables import load_table
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import TorchLogisticClassifierCV
from skl_torch_logreg.plot import RegularizationPathDisplay

X, y = load_table(__doc__, "leukemia", version=1, target="label")
X_train, X_test, y_train, y_test = train_test_split(
    X, y, test_size=1 / 3, stratify=y, random_state=0
)

classifier = TorchLogisticClassifierCV(alphas=np.logspace(1.5, -4, 23), l1_ratios=[1.0])
model = make_pipeline(StandardScaler(), classifier).fit(X_train, y_train)

coef = classifier.coef_[0]
print(f"Chosen alpha: {classifier.alpha_:.3g}")
print(f"Genes selected: {np.count_nonzero(coef)} of {len(coef):,}")
print(f"Test accuracy: {np.mean(model.predict(X_test) == y_test):.1%} on {len(y_test)} patients")
print(f"Largest coefficients (positive means {classifier.classes_[1]})")
for gene in np.argsort(-np.abs(coef))[:5]:
    print(f"  {X.columns[gene]:16}{coef[gene]:+.2f}")

RegularizationPathDisplay.from_estimator(model).figure_.savefig("gene_selection.png")
print("Saved gene_selection.png")
