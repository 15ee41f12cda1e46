"""Models pickled in format 4, by commit 49492dd, load completely.

Each file contains `(model, X, model.predict_proba(X), y)`. A stream has seen the first 30 rows.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import clone
from sklearn.metrics import log_loss

SAVED_DIRECTORY = Path(__file__).parents[1].joinpath("saved")
EXACT_FITS = [
    "classifier",
    "logistic_regression",
    "cv",
    "logistic_regression_cv",
    "ordinal",
    "multilabel",
    "multilabel_cv",
    "one_vs_rest",
    "proportions",
    "groups",
    "prior",
]
STREAMS = ["stream", "sparse_stream"]


class StateUnpickler(pickle.Unpickler):
    """Loads an estimator as a plain object with the saved state, so that no migration runs."""

    def find_class(self, module, name):
        if module == "skl_torch_logreg":
            return type(name, (), {})
        return super().find_class(module, name)


def load_fixture(name, unpickler_class=pickle.Unpickler):
    with open(SAVED_DIRECTORY / f"format4_{name}.pickle", "rb") as file:
        return unpickler_class(file).load()


@pytest.mark.parametrize("name", EXACT_FITS + STREAMS)
def test_predictions_are_unchanged(name):
    model, X, expected, _ = load_fixture(name)
    assert_allclose(model.predict_proba(X), expected, rtol=1e-12)
    assert_allclose(model.net_.predict_proba(X), expected, rtol=1e-12)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(X), expected, rtol=1e-12)


@pytest.mark.parametrize("name", EXACT_FITS + STREAMS)
def test_attributes_and_parameters_are_unchanged(name):
    model = load_fixture(name)[0]
    saved_model = load_fixture(name, StateUnpickler)[0]
    state = vars(saved_model)
    assert state["_format_version"] == 4
    assert repr(model).startswith(f"{type(saved_model).__name__}(")
    cloned_params = clone(model).get_params()
    for key, expected in state.items():
        if key.startswith("_"):
            continue
        assert_equal(getattr(model, key), expected, err_msg=key)
        if not key.endswith("_"):
            assert_equal(cloned_params[key], expected, err_msg=key)


@pytest.mark.parametrize("name", EXACT_FITS)
def test_refit_reproduces_the_saved_model(name):
    model, X, expected, y = load_fixture(name)
    saved_labels = model.predict(X)
    for refitted in (clone(model).fit(X, y), model.fit(X, y)):
        assert_allclose(refitted.predict_proba(X), expected, atol=1e-3)
        assert_array_equal(refitted.predict(X), saved_labels)


@pytest.mark.parametrize("name", STREAMS)
def test_stream_continues_to_learn(name):
    model, X, saved_probabilities, y = load_fixture(name)
    saved_loss = log_loss(y, saved_probabilities)
    exact_loss = log_loss(y, clone(model).fit(X, y).predict_proba(X))
    assert exact_loss < 0.9 * saved_loss
    assert model.partial_fit(X, y).history_[-1, "epoch"] == 2
    for _ in range(20):
        model.partial_fit(X, y)
    assert log_loss(y, model.predict_proba(X)) < 1.05 * exact_loss


@pytest.mark.parametrize("name", STREAMS)
def test_stream_resumes_from_the_saved_coefficients(name):
    model, X, _, y = load_fixture(name)
    saved_coef = model.coef_.copy()
    restarted = clone(model).partial_fit(X[30:33], y[30:33], classes=model.classes_)
    model.partial_fit(X[30:33], y[30:33])
    assert np.linalg.norm(model.coef_ - saved_coef) < np.linalg.norm(model.coef_ - restarted.coef_)
