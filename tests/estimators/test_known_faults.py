"""Small inputs that expose bugs in other libraries, with expected values."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import LN9, TWO_BY_TWO_X, TWO_BY_TWO_Y, fit_sklearn_reference, simulate
from sklearn.datasets import load_breast_cancer

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchLogisticClassifierCV


def fit_slope(X=TWO_BY_TWO_X, y=TWO_BY_TWO_Y, sample_weight=None, **params):
    return Classifier(**params).fit(X, y, sample_weight).coef_[0, 0]


@pytest.mark.parametrize(
    ("C", "coef", "intercept"), [(np.inf, LN9, -LN9 / 2), (1, 0.66872, -0.33436)]
)
def test_two_by_two_table(C, coef, intercept):
    model = Classifier(C=C).fit(TWO_BY_TWO_X, TWO_BY_TWO_Y)
    assert_allclose([model.coef_[0, 0], model.intercept_[0]], [coef, intercept], atol=1e-6)


@pytest.mark.parametrize(("C", "expected"), [(1, 0.680546), (np.inf, np.log(4))])
def test_rare_events(C, expected):
    X = np.repeat([[0.0], [0], [1], [1]], [10_000, 1, 10_000, 4], axis=0)
    y = np.repeat([0, 1, 0, 1], [10_000, 1, 10_000, 4])
    assert fit_slope(X, y, C=C) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("offset", "dtype"), [(2000, "f8"), (2000, "f4"), (1.7e12, "f8")])
def test_slope_is_invariant_to_an_offset(offset, dtype, convert):
    X = convert((TWO_BY_TWO_X + offset).astype(dtype))
    assert fit_slope(X) == pytest.approx(0.66872, abs=1e-5)
    assert fit_slope(X, C=np.inf) == pytest.approx(LN9, abs=1e-5)


@pytest.mark.parametrize("scale", [1e-100, 1e-4, 1e4, 1e100])
def test_slope_scales_inversely_with_the_column(scale):
    assert fit_slope(TWO_BY_TWO_X * scale, C=np.inf) * scale == pytest.approx(LN9)


def test_unscaled_breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    expected = fit_sklearn_reference(X - X.mean(0), y).predict_proba(X - X.mean(0))
    assert_allclose(Classifier().fit(X, y).predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize(
    "extra_column",
    [
        TWO_BY_TWO_X,
        1 - TWO_BY_TWO_X,
        0 * TWO_BY_TWO_X,
        0 * TWO_BY_TWO_X + 1,
        0 * TWO_BY_TWO_X + 0.1,
        0 * TWO_BY_TWO_X + 1e9,
    ],
)
def test_redundant_column(extra_column):
    X = np.c_[TWO_BY_TWO_X, extra_column]
    model = Classifier(C=np.inf).fit(X, TWO_BY_TWO_Y)
    assert_allclose(model.predict_proba(X)[:, 1], np.repeat([0.25, 0.75], 4), atol=1e-8)
    assert abs(model.coef_).max() < 5


def test_sample_weight_acts_as_row_counts():
    X, y = np.array([[0.0], [0], [1], [1]]), [0, 1, 0, 1]
    assert fit_slope(X, y, [300, 100, 100, 300], solver="saga") == pytest.approx(2.140544, abs=2e-6)


def test_class_weight_with_digit_strings():
    model = Classifier(class_weight={"1": 1, "2": 3}).fit(
        TWO_BY_TWO_X, np.array(["1", "2"])[TWO_BY_TWO_Y]
    )
    assert_allclose([model.coef_[0, 0], model.intercept_[0]], [0.871, 0.598], atol=1e-3)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_class_with_zero_weight(class_weight):
    with pytest.raises(ValueError, match=r"zero in class \['no'\]"):
        Classifier(class_weight=class_weight).fit(
            TWO_BY_TWO_X, np.array(["no", "yes"])[TWO_BY_TWO_Y], TWO_BY_TWO_Y
        )
    X, y = simulate(200, 3, 4)
    model = Classifier(class_weight=class_weight).fit(X, y, y != 1)
    expected = fit_sklearn_reference(X[y != 1], y[y != 1], class_weight=class_weight)
    assert_allclose(model.coef_, np.insert(expected.coef_, 1, 0, axis=0), atol=1e-6)
    assert_allclose(
        model.predict_proba(X), np.insert(expected.predict_proba(X), 1, 0, 1), atol=1e-6
    )
    assert -np.inf < model.intercept_[1] < -1000


def test_log_probabilities_in_the_tails():
    log_probabilities = (
        Classifier().fit(TWO_BY_TWO_X, TWO_BY_TWO_Y).predict_log_proba([[100], [-2000]])
    )
    assert_allclose(
        [log_probabilities[0, 0], log_probabilities[1, 1]], [-66.54, -1337.78], atol=0.01
    )


def test_lasso_does_not_penalise_the_intercept():
    X, y = np.tile([[0.0], [1]], (10, 1)), np.arange(20) >= 2
    model = Classifier(C=0.01, l1_ratio=1).fit(X, y)
    assert model.coef_[0, 0] == 0
    assert model.intercept_[0] == pytest.approx(LN9)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.float32, str, object])
def test_predict_preserves_the_label_dtype(dtype):
    y = np.array([10, 10, 10, 50, 50, 20]).astype(str if dtype is object else dtype).astype(dtype)
    model = Classifier().fit(np.zeros((6, 1)), y)
    assert_allclose(model.predict_proba([[0.0]]), [[1 / 2, 1 / 6, 1 / 3]])
    assert_array_equal(model.predict([[0.0]]), y[:1], strict=True)


def test_boolean_labels():
    predicted = Classifier().fit(TWO_BY_TWO_X, TWO_BY_TWO_Y == 1).predict([[0], [1]])
    assert_array_equal(predicted, np.array([False, True]), strict=True)


@pytest.mark.parametrize("shape", [(3, 3), (5, 2)])
def test_warm_start_is_ignored_when_the_shape_changes(shape):
    model = Classifier(warm_start=True).fit(*simulate(50, 3))
    X, y = simulate(50, *shape)
    assert_array_equal(model.fit(X, y).coef_, Classifier().fit(X, y).coef_)


def _to_csr_with_int64_indices(X):
    matrix = sp.csr_array(X)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def _to_unsorted_csr_with_duplicates(X):
    n_rows, n_features = X.shape
    columns = np.tile(np.arange(n_features)[::-1], 2 * n_rows)
    return sp.csr_matrix(
        (np.tile(X[:, ::-1] / 2, 2).ravel(), columns, np.arange(n_rows + 1) * 2 * n_features)
    )


@pytest.mark.parametrize(
    "convert",
    [
        sp.csr_matrix,
        sp.csc_array,
        sp.coo_matrix,
        sp.lil_array,
        _to_csr_with_int64_indices,
        _to_unsorted_csr_with_duplicates,
        pd.DataFrame,
        np.asfortranarray,
        lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
        lambda X: X.astype(">f8"),
    ],
)
def test_storage_format_does_not_affect_the_fit_and_input_is_not_mutated(convert):
    X, y = simulate(40, 3)
    X_converted, X_original = convert(X), convert(X)
    assert_allclose(
        Classifier().fit(X_converted, y).predict_proba(X_converted),
        fit_sklearn_reference(X, y).predict_proba(X),
        atol=1e-8,
    )
    if sp.issparse(X_converted) and X_converted.format == "csr":
        assert_array_equal(X_converted.indices, X_original.indices)
        assert_array_equal(X_converted.data, X_original.data)
    elif not sp.issparse(X_converted):
        assert_array_equal(X_converted, X)


def test_reversed_single_column_and_read_only_memmap(tmp_path):
    assert fit_slope(TWO_BY_TWO_X[::-1, ::-1], TWO_BY_TWO_Y[::-1]) == pytest.approx(
        0.66872, abs=1e-6
    )
    np.save(tmp_path / "x.npy", TWO_BY_TWO_X)
    assert fit_slope(np.load(tmp_path / "x.npy", mmap_mode="r")) == pytest.approx(0.66872, abs=1e-6)


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_class_of_one_row_in_cross_validation():
    X, y = simulate(13, 2)[0], np.repeat([0, 1, 2], [6, 6, 1])
    assert np.isfinite(TorchLogisticClassifierCV(cv=3, Cs=3).fit(X, y).scores_).all()


def test_empty_columns_use_no_solver_memory():
    rng = np.random.default_rng(0)
    X = sp.random_array((200, 1_000_000), density=1e-5, format="csr", random_state=rng)
    y, nonzero_columns = np.arange(200) % 20, np.unique(X.indices)
    tracemalloc.start()
    model = Classifier().fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50e6  # of NumPy's and SciPy's arrays; a dense X would take 1.6 GB
    assert np.count_nonzero(model.coef_.any(0)) == len(nonzero_columns)
    assert_allclose(
        model.coef_[:, nonzero_columns],
        fit_sklearn_reference(X[:, nonzero_columns], y, solver="newton-cg").coef_,
        atol=2e-3,
    )


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("index_dtypes", [("i8", "i4"), ("i4", "i8"), ("u4", "u4"), ("i2", "i4")])
@pytest.mark.usefixtures("two_threads")
def test_mismatched_sparse_index_dtypes(index_dtypes, n_classes):
    X, y = simulate(30_000, 5000, n_classes, density=0.002)
    X_recast = X.copy()
    X_recast.indices, X_recast.indptr = (
        X.indices.astype(index_dtypes[0]),
        X.indptr.astype(index_dtypes[1]),
    )
    expected = Classifier().fit(X, y)
    assert_allclose(Classifier().fit(X_recast, y).coef_, expected.coef_, atol=1e-4)
    assert_allclose(expected.predict_proba(X_recast), expected.predict_proba(X))


FORK_SCRIPT = """
import multiprocessing, numpy as np, torch
from skl_torch_logreg import LogisticRegression

torch.set_num_threads(2)
rng = np.random.default_rng(0)
X = rng.normal(size=(50_000, 50))
y = X[:, 0] + rng.logistic(size=len(X)) > 0

def fit_and_predict():
    return LogisticRegression().fit(X, y).predict_proba(X)

expected = fit_and_predict()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert abs(pool.apply_async(fit_and_predict).get(60) - expected).max() < 1e-4
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_fits_and_predicts():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True)
