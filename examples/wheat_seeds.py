"""Tell three kinds of wheat apart by mini-batch training, and watch the validation curves.

Usage: python wheat_seeds.py [seeds.csv]
"""

from _tables import load_table
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg.plot import HistoryDisplay

X, y = load_table(__doc__, "seeds", version=1, target="type")
classifier = TorchLogisticClassifier(
    alpha=0.1,
    solver="adam",
    lr=0.01,
    batch_size=16,
    max_iter=100,
    validation_fraction=0.2,
    random_state=0,
)
model = make_pipeline(StandardScaler(), classifier)

# With about 200 seeds one test set would be too small to trust, so each seed is tested once.
accuracies = cross_val_score(
    model, X, y, cv=StratifiedKFold(shuffle=True, random_state=0), error_score="raise"
)
print(f"Cross-validated accuracy: {accuracies.mean():.1%}")

model.fit(X, y)
print(f"Validation accuracy after the last epoch: {classifier.history_[-1, 'valid_acc']:.1%}")
HistoryDisplay.from_estimator(model).figure_.savefig("wheat_seeds.png")
print("Saved wheat_seeds.png")
