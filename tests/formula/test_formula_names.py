"""An estimator after a `Formula` receives the names of its columns and terms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import (
    Formula,
    SeparationWarning,
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
)

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {"tenure": rng.normal(size=120), "Contract": rng.choice(["1:m", "[1y]", "2y"], 120)}
)
Y = rng.integers(3, size=120)
# tenure, 2 columns of Contract, 2 of the spline, and 2 of the interaction
FORMULA = "tenure * Contract + ns(tenure ** 2, knots=[0.5])"


def fit_coefficients(estimator, *steps, **options):
    return make_pipeline(*steps, clone(estimator).set_params(**options)).fit(X, Y)[-1].coef_


@pytest.mark.parametrize(
    "estimator",
    [
        TorchLogisticClassifier(),
        TorchLogisticClassifier(multi_class="ovr"),
        TorchLogisticClassifierCV(alphas=[1.0], cv=2),
        TorchOrdinalClassifier(),
    ],
)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_term_name_selects_its_columns(estimator, is_sparse):
    formula = Formula(FORMULA, sparse=is_sparse)
    assert_allclose(
        fit_coefficients(estimator, formula, penalty_factor={"Contract": 0}),
        fit_coefficients(estimator, formula, penalty_factor=[1, 0, 0, 1, 1, 1, 1]),
    )


@pytest.mark.parametrize("uses_frames", [False, True])
@pytest.mark.parametrize(
    ("bounds", "expected_indices"),
    [
        ({"tenure": (0, 0)}, [0]),
        ({"Contract": (0, 0)}, [1, 2]),
        ({"Contract[2y]": (None, None), "Contract": (0, 0)}, [2]),
        ({"ns(tenure ** 2, knots=[0.5])": (0, 0)}, [3, 4]),
        ({"tenure:Contract": (0, 0)}, [5, 6]),
    ],
)
def test_bounds_by_term_and_by_column(uses_frames, bounds, expected_indices):
    steps = [Formula(FORMULA)]
    if uses_frames:
        steps = [step.set_output(transform="pandas") for step in (*steps, StandardScaler())]
    coef = fit_coefficients(TorchLogisticClassifier(), *steps, bounds=bounds)
    assert np.flatnonzero(~coef.any(0)).tolist() == expected_indices


def test_index_selects_a_column_and_unknown_term_raises():
    coef = fit_coefficients(TorchLogisticClassifier(), Formula(FORMULA), bounds={1: (0, 0)})
    assert np.flatnonzero(~coef.any(0)).tolist() == [1]
    with pytest.raises(ValueError, match=r"not in X: \['contract'\].*'Contract\[2y\]'"):
        fit_coefficients(TorchLogisticClassifier(), Formula(FORMULA), bounds={"contract": (0, 0)})


def test_names_are_preserved_by_pickling_but_not_by_indexing_or_refitting():
    features = Formula(FORMULA).fit_transform(X)
    model = TorchLogisticClassifier(penalty_factor={"Contract": 0})
    model.fit(pickle.loads(pickle.dumps(features)), Y)
    assert_array_equal(model.predict(np.array(features)), model.predict(features))
    assert type(features + 1) is type(pickle.loads(pickle.dumps(features[:2]))) is np.ndarray
    assert type(features.sum()) is np.float64
    with pytest.raises(ValueError, match="X has no column names"):
        model.fit(features[:, ::-1], Y)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Formula("tenure + Contract")], r"by Contract\[2y\],"),
        ([Formula("tenure + Contract", sparse=True)], r"by Contract\[2y\],"),
        (
            [Formula("tenure + Contract"), StandardScaler(with_mean=False)],
            r"by x1,.*pipeline\[:-1\].get_feature_names_out\(\)\[1\]",
        ),
    ],
)
def test_separation_warning_identifies_the_level(steps, message):
    with pytest.warns(SeparationWarning, match=message):
        make_pipeline(*steps, TorchLogisticClassifier(alpha=0)).fit(
            X, (Y > 0) | (X["Contract"] == "2y")
        )
