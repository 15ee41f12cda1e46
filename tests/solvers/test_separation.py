"""SeparationWarning, and Firth's penalized likelihood."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from reference_data import LN9, TWO_BY_TWO_X, simulate, simulate_ordinal
from scipy.optimize import linprog
from sklearn.datasets import load_iris

from skl_torch_logreg import SeparationWarning, TorchOrdinalClassifier
from skl_torch_logreg import TorchLogisticClassifier as Classifier

QUASI_SEPARATED_Y = [1, 1, 0, 0, 1, 1, 1, 1]


def test_complete_separation():
    X = pd.DataFrame({"dose": [-2.0, -1, 1, 2]})
    with pytest.warns(SeparationWarning, match="by dose, so no finite estimate.*alpha > 0.*firth"):
        model = Classifier(C=np.inf).fit(X, [0, 0, 1, 1])
    assert model.predict(X).tolist() == [0, 0, 1, 1]
    assert model.n_iter_[0] < 20


def test_quasi_complete_separation():
    with pytest.warns(SeparationWarning, match="by x0,"):
        model = Classifier(C=np.inf).fit(TWO_BY_TWO_X, QUASI_SEPARATED_Y)
    assert_allclose(model.predict_proba([[0], [1]])[:, 1], [0.5, 1], atol=1e-5)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_classes"),
    [(200, 4, 2), (200, 4, 3), (40_000, 40, 2), (3000, 400, 2)],
)
def test_warning_names_only_the_separating_feature(n_rows, n_features, n_classes, convert):
    X, y = simulate(n_rows, n_features, n_classes)
    X[:, 2] = (y == 1) & (np.arange(n_rows) < 20)
    with pytest.warns(SeparationWarning, match="by x2, so"):
        Classifier(C=np.inf).fit(convert(X), y)


def test_multinomial_ordinal_and_partly_penalised():
    with pytest.warns(SeparationWarning):
        Classifier(C=np.inf).fit(*load_iris(return_X_y=True))
    X, y = simulate_ordinal(200, 3)
    X[:, 1] = (y == 3) & (np.arange(200) < 50)
    with pytest.warns(SeparationWarning, match="by x1, so"):
        TorchOrdinalClassifier(C=np.inf).fit(X, y)
    with pytest.warns(SeparationWarning, match="by x1, so"):
        Classifier(l1_ratio=1, penalty_factor=[1, 0, 1]).fit(X, y == 3)
    assert Classifier(C=np.inf, bounds=(None, 5)).fit(X, y == 3).coef_[0, 1] == 5


def is_separated(X, y):
    """Whether a linear program finds nonnegative margins with a positive sum."""
    X_signed = np.c_[X, np.ones(len(y))] * (2 * y - 1)[:, None]
    return -linprog(-X_signed.sum(0), -X_signed, np.zeros(len(y)), bounds=(-1, 1)).fun > 1e-7


@pytest.mark.parametrize("seed", range(60))
def test_warns_exactly_when_a_linear_program_finds_separation(seed):
    rng = np.random.default_rng(seed)
    X, y = simulate(rng.integers(12, 40), rng.integers(2, 7), seed=seed)
    if seed % 2:
        X = (X > 0.5) * 1.0
    expected = [SeparationWarning] * bool(is_separated(X, y))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Classifier(C=np.inf).fit(X * 10 ** rng.uniform(-3, 3, X.shape[1]), y)
    assert [warning.category for warning in caught] == expected


@pytest.mark.parametrize("overlap", [1e-3, 1e-6])
def test_slight_overlap_has_a_finite_optimum(overlap):
    X = np.array([[-2, -1, overlap, -overlap, 1, 2]]).T + 5
    assert 5 < Classifier(C=np.inf).fit(X, [0, 0, 0, 1, 1, 1]).coef_[0, 0] < 20


@pytest.mark.parametrize(
    "X",
    [
        TWO_BY_TWO_X,
        sp.csr_array(TWO_BY_TWO_X),
        np.c_[TWO_BY_TWO_X, TWO_BY_TWO_X],
        TWO_BY_TWO_X * 1e6 + 1e9,
    ],
)
def test_firth_adds_a_half_to_each_cell(X):
    model = Classifier(C=np.inf, firth=True).fit(X, QUASI_SEPARATED_Y)
    assert_allclose(model.decision_function(X)[[0, -1]], [0, LN9], atol=1e-6)


def test_firth_solves_its_score_equations():
    X, y = simulate(60, 5)
    sample_weight = np.arange(60) % 3
    p = Classifier(C=np.inf, firth=True).fit(X, y, sample_weight).predict_proba(X)[:, 1]
    Z = np.c_[X, np.ones(60)]
    Z_weighted = Z * np.sqrt(sample_weight * p * (1 - p))[:, None]
    leverages = np.diag(Z_weighted @ np.linalg.pinv(Z_weighted))
    assert_allclose(Z.T @ (sample_weight * (y - p) + leverages * (0.5 - p)), 0, atol=1e-4)


@pytest.mark.parametrize(
    ("params", "n_classes", "message"),
    [
        ({"C": 1}, 2, "alpha=0"),
        ({}, 3, "a binary target"),
        ({"bounds": (0, 1)}, 2, "bounds=None"),
        ({"solver": "sgd"}, 2, "an exact solver"),
    ],
)
def test_firth_rejects_unsupported_parameters(params, n_classes, message):
    with pytest.raises(ValueError, match=f"firth=True needs {message}"):
        Classifier(**{"C": np.inf, "firth": True, **params}).fit(*simulate(40, 2, n_classes))


@pytest.mark.parametrize("scale", [1, 0.1, 50])
def test_firth_treats_sample_weight_as_row_counts(scale):
    cell_counts = np.array([30, 10, 2, 38]) * scale
    model = Classifier(C=np.inf, firth=True).fit([[0], [0], [1], [1]], [0, 1, 0, 1], cell_counts)
    a, b, c, d = cell_counts + 0.5
    assert model.coef_[0, 0] == pytest.approx(np.log(a * d / (b * c)), abs=1e-5)
