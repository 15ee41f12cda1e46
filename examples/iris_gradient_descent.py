"""Separate two iris species by plain gradient descent, and draw the cost curve.

Usage: python iris_gradient_descent.py
"""

from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg.plot import HistoryDisplay

X, y = load_iris(return_X_y=True)
X, y = X[y < 2], y[y < 2]  # setosa and versicolor
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)

# One batch of all the rows makes each epoch a single step down the gradient.
model = TorchLogisticClassifier(solver="sgd", batch_size=-1, lr=0.1, max_iter=200)
model.fit(X_train, y_train)

print(f"Cost in the first epoch: {model.history_[0, 'train_loss']:.3f}")
print(f"Cost in the last epoch: {model.history_[-1, 'train_loss']:.3f}")
print(f"Test accuracy: {model.score(X_test, y_test):.1%}")

HistoryDisplay.from_estimator(model).figure_.savefig("iris_gradient_descent.png")
print("Saved iris_gradient_descent.png")
