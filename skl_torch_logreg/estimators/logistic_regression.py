"""The classifier under scikit-learn's name."""

from sklearn import linear_model

from .classifier import TorchLogisticClassifier


class LogisticRegression(TorchLogisticClassifier, linear_model.LogisticRegression):
    # Pipelines name a step after its class, and tools such as eli5 test for scikit-learn's class.
    __doc__ = TorchLogisticClassifier.__doc__
    __module__ = "skl_torch_logreg"  # pickles name the public path, which will not move
