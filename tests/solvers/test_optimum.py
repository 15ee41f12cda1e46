"""Default fits reach the optimum, whichever method a problem's shape selects."""

import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import compute_loss_gradient, fit_sklearn_reference, objective, simulate
from reference_solver import estimate_relative_gap
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import OneHotEncoder

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg.operators import placement, shard, threads
from skl_torch_logreg.operators.dense import DenseDesign


def make_one_hot_data():
    codes = np.random.default_rng(0).zipf(1.6, (20_000, 4)).clip(0, 15)
    X = OneHotEncoder(sparse_output=False).fit_transform(codes)
    return X, (X @ np.sin(np.arange(60)) + np.random.default_rng(1).logistic(size=len(X)) > 1) * 1


SHAPES = {
    "small": lambda: simulate(200, 5, 3),
    "tall": lambda: simulate(40_000, 30, decay=1.0),
    "tall multinomial": lambda: simulate(70_000, 4, 3),
    "many classes": lambda: simulate(12_000, 90, 8, decay=0.7),
    "raw digits": lambda: load_digits(return_X_y=True),
    "wide": lambda: simulate(60, 900, 3),
    "square": lambda: simulate(1100, 1000),
    "one-hot": make_one_hot_data,
    "sparse": lambda: simulate(8000, 4000, density=0.01),
    "sparse multinomial": lambda: simulate(1500, 2000, 5, density=0.01),
    "sparse and narrow": lambda: simulate(30_000, 40, 3, density=0.18),
}


@pytest.fixture(scope="module", params=SHAPES)
def problem(request):
    X, y = SHAPES[request.param]()
    X = X.astype(np.float32).astype(float)  # the same problem in both dtypes
    sample_weight = np.random.default_rng(0).integers(0, 4, len(y)).astype(float)
    solver = "newton-cholesky" if request.param in ("many classes", "raw digits") else "newton-cg"
    reference = fit_sklearn_reference(X, y, sample_weight, solver)
    return X, y, sample_weight, objective(reference, X, y, weights=sample_weight)


def compute_gap(model, problem):
    X, y, sample_weight, optimum = problem
    return objective(model, X, y, weights=sample_weight) / optimum - 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 1e-5)])
@pytest.mark.usefixtures("two_threads")
def test_default_accuracy(problem, dtype, tolerance):
    X, y, sample_weight, _ = problem
    model = Classifier().fit(X.astype(dtype), y, sample_weight)
    assert model.coef_.dtype == model.intercept_.dtype == dtype
    assert abs(compute_gap(model, problem)) < tolerance


@pytest.mark.usefixtures("two_threads")
def test_sorted_shifted_and_column_major(problem):
    X, y, sample_weight, _ = problem
    order = y.argsort()
    shift = 0 if sp.issparse(X) else np.where(np.arange(X.shape[1]) % 3, 0, 2.0**20)
    X_transformed = X[order] if sp.issparse(X) else np.asfortranarray(X[order] + shift)
    model = Classifier().fit(X_transformed, y[order], sample_weight[order])
    model.intercept_ += (model.coef_ * shift).sum(1)
    assert abs(compute_gap(model, problem)) < 1e-6


def test_portable_path_avoids_the_default_device(problem, monkeypatch):
    """Exercises the GPU code path."""
    monkeypatch.setattr(placement, "KERNEL_MIN_DENSE_ENTRIES", np.inf)
    monkeypatch.setattr(placement, "KERNEL_MIN_SPARSE_ENTRIES", np.inf)
    X, y, sample_weight, _ = problem
    with torch.device("meta"):
        model = Classifier().fit(X, y, sample_weight)
        assert model.predict_proba(X).shape == (len(y), y.max() + 1)
    assert abs(compute_gap(model, problem)) < 1e-6


def test_small_blocks_with_caching_disabled(problem, monkeypatch, set_options):
    X, y, sample_weight, _ = problem
    set_options(cache_bytes_range=(0, 0))
    monkeypatch.setattr(shard, "get_block_row_count", lambda design, n_logits: len(y) // 3)
    assert abs(compute_gap(Classifier().fit(X, y, sample_weight), problem)) < 1e-6


def test_small_tol_reaches_rounding_level(problem):
    X, y, sample_weight, _ = problem
    model = Classifier(tol=1e-14).fit(X, y, sample_weight)
    gradient, intercept_gradient = compute_loss_gradient(model, X, y, sample_weight)
    gradient_scale = (abs(X).T @ sample_weight).max()
    assert (
        max(abs(gradient + model.coef_).max(), abs(intercept_gradient).max())
        < 1e-12 * gradient_scale
    )


@pytest.mark.usefixtures("two_threads")
def test_two_fits_agree_exactly(problem):
    X, y = problem[:2]
    assert_array_equal(Classifier().fit(X, y).coef_, Classifier().fit(X, y).coef_)


def test_thread_count_respects_the_container_cpu_quota(monkeypatch):
    if threads._load_openmp() is None:
        pytest.skip("the limit needs OpenMP")
    monkeypatch.setattr(threads, "get_allowed_core_count", lambda: 2)
    thread_counts, product, original_thread_count = (
        set(),
        DenseDesign.multiply,
        torch.get_num_threads(),
    )
    monkeypatch.setattr(
        DenseDesign,
        "multiply",
        lambda *args: thread_counts.add(torch.get_num_threads()) or product(*args),
    )
    X = np.random.default_rng(0).normal(size=(30_000, 100))
    torch.set_num_threads(8)
    try:
        Classifier().fit(X, X[:, :3].round().argmax(1)).predict(X)
        assert (thread_counts, torch.get_num_threads()) == ({2}, 8)
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.usefixtures("two_threads")
def test_kernels_without_openmp(set_options):
    X, y = SHAPES["tall"]()
    expected = Classifier().fit(X, y).coef_
    set_options(uses_openmp=False)
    assert_array_equal(Classifier().fit(X, y).coef_, expected)


@pytest.mark.parametrize("shape", [(300, 4), (50_000, 25)])
def test_unpenalised_fit_is_within_a_ten_thousandth_of_a_standard_error(shape):
    X, y = simulate(*shape, decay=1.0)
    expected = sm.Logit(y, sm.add_constant(X)).fit(disp=0, tol=1e-13)
    scales = np.logspace(-4, 5, shape[1])
    model = Classifier(C=np.inf).fit(X * scales, y)
    errors = np.r_[model.intercept_, model.coef_[0] * scales] - expected.params
    assert abs(errors / expected.bse).max() < 1e-4


@pytest.mark.parametrize("n_rows", [500, 60_000])
@pytest.mark.parametrize("difference", [1e-3, 1e-6, 1e-8])
def test_signal_in_a_tiny_difference_of_columns(n_rows, difference):
    X, y = simulate(n_rows, 20)
    X_collinear = X.copy()
    X_collinear[:, 1] = X[:, 0] + difference * X[:, 1]
    minimum = objective(fit_sklearn_reference(X, y, C=np.inf), X, y, np.inf)
    assert objective(Classifier(C=np.inf).fit(X_collinear, y), X_collinear, y, np.inf) < minimum * (
        1 + 1e-6
    )


@pytest.mark.parametrize("C", [1.0, np.inf])
@pytest.mark.parametrize("n_rows", [300, 60_000])
def test_extreme_outlier_does_not_cause_false_convergence(C, n_rows):
    X, y = simulate(n_rows, 3)
    expected = fit_sklearn_reference(X[1:], y[1:], C=C)
    X[0], y[0] = [1e12 * np.sign(expected.coef_[0, 0]), 0, 0], 1
    assert_allclose(Classifier(C=C).fit(X, y).coef_, expected.coef_, rtol=2e-3)


def test_almost_separable_raw_data():
    X, y = simulate(80, 100, 5, decay=1.0)
    X *= np.logspace(-3, 3, 100)
    model = Classifier().fit(X, y)
    assert estimate_relative_gap(model, X, y) <= model.optimality_gap_ <= 1e-6


@pytest.mark.parametrize("solver", ["lbfgs", "newton-cg", "newton-cholesky", "sag", "saga"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_solver_names_give_the_same_model(solver, fit_intercept):
    X, y = load_iris(return_X_y=True)
    model = Classifier(solver=solver, fit_intercept=fit_intercept).fit(X, y)
    expected = fit_sklearn_reference(X, y, fit_intercept=fit_intercept)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-5)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("scaling", [1, 5])
def test_liblinear_penalises_the_intercept(l1_ratio, scaling):
    X, y = simulate(100, 4)
    params = {"C": 0.3, "l1_ratio": l1_ratio, "intercept_scaling": scaling}
    model = Classifier(solver="liblinear", **params).fit(X + 2, y)
    expected = fit_sklearn_reference(X + 2, y, solver="liblinear", random_state=0, **params)
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-4)


def test_penalty_overrides_the_other_parameters():
    X, y = simulate(100, 4)
    for legacy_params, equivalent_params in [
        ({"penalty": None, "C": 0.1}, {"C": np.inf}),
        ({"penalty": "l1"}, {"l1_ratio": 1}),
        ({"penalty": "l2", "l1_ratio": 0.5}, {}),
        ({"penalty": "elasticnet", "l1_ratio": 0.5}, {"l1_ratio": 0.5}),
    ]:
        assert_array_equal(
            Classifier(**legacy_params).fit(X, y).coef_,
            Classifier(**equivalent_params).fit(X, y).coef_,
        )


@pytest.mark.parametrize("max_iter", [0, 1, 2])
def test_reaching_max_iter_warns(max_iter):
    with pytest.warns(ConvergenceWarning, match=f"max_iter={max_iter}"):
        model = Classifier(max_iter=max_iter).fit(*load_iris(return_X_y=True))
    assert model.n_iter_.tolist() == [max_iter]


def test_optimum_not_representable_in_float32_warns():
    X, y = simulate(500, 2)
    X = np.c_[X[:, 0] + 1000, X[:, 0] + 1e-3 * X[:, 1], X[:, 0] * 1e-3 + 1e3 * X[:, 0] ** 2]
    X[:, 2] = X[:, 1] + 3e-6 * (y + np.random.default_rng(0).normal(size=500))
    with pytest.warns(ConvergenceWarning, match="float64"):
        Classifier(C=1e12).fit(X.astype(np.float32), y)


def test_saturated_rare_columns_do_not_cause_false_convergence():
    rng = np.random.default_rng(0)
    X = (rng.random((2700, 340)) < rng.random(340) ** 6) * 1.0
    y = (X @ rng.normal(size=(340, 5)) + rng.gumbel(size=(2700, 5))).argmax(1)
    sample_weight = rng.lognormal(0, 1.5, 2700)
    model = Classifier(C=1e4).fit(sp.csr_array(X), y, sample_weight)
    bound = (
        1e4
        * ((compute_loss_gradient(model, X, y, sample_weight)[0] + model.coef_ / 1e4) ** 2).sum()
        / 2
    )
    assert bound < 1e-4 * objective(model, X, y, 1e4, weights=sample_weight)
