"""The compiled kernels: each inner solver, and the handover to the torch solver."""

import math

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from pairwise import parametrize_pairs
from reference_data import simulate
from reference_solver import estimate_relative_gap
from sklearn.datasets import load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import PolynomialFeatures

from skl_torch_logreg import SeparationWarning
from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg.kernels import compilation, scalar_math
from skl_torch_logreg.kernels.bundles import Kernel
from skl_torch_logreg.objective.result import Method, Status

LASSO = {"l1_ratio": 1, "alpha": 2}
SPARSE = {"n": 1500, "d": 2500, "density": 0.01}
CASES = {
    "binary": ("newton-cholesky", {"n": 200, "d": 5}, {}),
    "multinomial": ("newton-cholesky", {"n": 4000, "d": 5, "n_classes": 4}, {}),
    "reused Hessian": ("newton-cholesky", {"n": 3000, "d": 40, "decay": 0.3}, {}),
    "no penalty": ("newton-cholesky", {"n": 400, "d": 4, "n_classes": 3}, {"alpha": 0}),
    "diagonal": ("newton-cg", {"n": 300, "d": 90, "n_classes": 9}, {}),
    "class blocks": ("newton-cg", {"n": 200, "d": 25, "n_classes": 15}, {}),
    "row space": ("newton-cg", {"n": 90, "d": 300, "n_classes": 5}, {}),
    "sparse": ("newton-cg", {"n": 500, "d": 900, "density": 0.01, "n_classes": 3}, {}),
    "lasso": ("newton-cd-gram", {"n": 300, "d": 20, "decay": 1.0}, LASSO),
    "elastic net": ("newton-cd-gram", {"n": 300, "d": 8, "n_classes": 4}, {"l1_ratio": 0.7}),
    "working set": ("newton-cd-gram", {"n": 70, "d": 900}, {"l1_ratio": 1, "alpha": 6}),
    "wide multinomial lasso": ("newton-cd", {"n": 70, "d": 300, "n_classes": 9}, LASSO),
    "many-class lasso": ("newton-cd", {"n": 500, "d": 20, "n_classes": 30}, LASSO),
    "sparse lasso": ("newton-cd", SPARSE, {"l1_ratio": 1, "alpha": 0.5}),
    "sparse elastic net": ("newton-cd", SPARSE | {"n_classes": 3}, {"l1_ratio": 0.7}),
}


@parametrize_pairs(
    case=CASES,
    extras=["none", "weights and factors", "no intercept"],
    dtype=[np.float64, np.float32],
)
def test_inner_solver_proves_its_own_kind_of_problem(case, extras, dtype, get_results):
    solver, shape, params = CASES[case]
    X, y = simulate(**shape)
    X = (X if sp.issparse(X) else X + 0.3).astype(dtype)
    model, weights = Classifier(**params, fit_intercept=extras != "no intercept"), None
    if extras == "weights and factors":
        rng = np.random.default_rng(0)
        weights = rng.uniform(0, 5, len(y)) * (rng.random(len(y)) > 0.1)
        model.set_params(penalty_factor=rng.uniform(0.5, 2, X.shape[1]))
    model.fit(X, y, weights)
    (result,) = get_results()
    assert (result.status, result.methods) == (Status.CONVERGED, (Method("kernel", solver),))
    assert model.coef_.dtype == model.intercept_.dtype == dtype
    assert model.optimality_gap_ <= (1e-6 if dtype == np.float64 else 1e-5)
    assert estimate_relative_gap(model, X, y, weights) <= model.optimality_gap_ + 1e-10


@pytest.mark.parametrize("class_count", [2, 4])
def test_coordinate_descent_takes_a_penalised_intercept(class_count, get_results):
    X, y = simulate(**SPARSE, n_classes=class_count)
    model = Classifier(alpha=0.5, l1_ratio=1, solver="liblinear", intercept_scaling=0.5).fit(X, y)
    assert get_results()[0].methods == (Method("kernel", "newton-cd"),)
    augmented = sp.hstack((X, np.full((len(y), 1), 0.5)), format="csr")
    expected = Classifier(alpha=0.5, l1_ratio=1, fit_intercept=False, tol=1e-8).fit(augmented, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(augmented), atol=2e-3)


def test_weak_lasso_on_raw_polynomials_stays_in_the_kernel(get_results):
    X, y = load_wine(return_X_y=True)
    X = PolynomialFeatures(include_bias=False).fit_transform(X)
    model = Classifier(alpha=0.01, l1_ratio=1).fit(X, y)
    assert get_results()[0].methods[-1].executor == "kernel"
    assert estimate_relative_gap(model, X, y) < 1e-6


def test_lasso_zeros_are_exact_if_the_first_column_has_no_penalty():
    X, y = simulate(300, 6, 3)
    model = Classifier(alpha=10, l1_ratio=1, penalty_factor=[0, 0.5, 1, 3, 0, 1]).fit(X, y)
    assert abs(model.coef_[model.coef_ != 0]).min() > 0.1


def test_scalar_functions_match_libm():
    def compute_functions(x):
        return scalar_math.exp(-x), scalar_math.log1p(x), scalar_math.softplus(-x)

    evaluate = Kernel(compute_functions, ("f8,",))
    compilation.compile_kernels([evaluate], ())
    for x in np.geomspace(1e-20, 300, 2000):
        expected = math.exp(-x), math.log1p(x), math.log1p(math.exp(-x))
        assert_allclose(evaluate(x), expected, rtol=1e-15 * max(x, 1))


def test_history_ends_at_the_objective_per_unit_of_weight():
    X, y = simulate(100, 3)
    model = Classifier(C=2).fit(X, y, np.full(100, 3.0))
    losses = -3 * model.predict_log_proba(X)[np.arange(100), y]
    history = model.history_
    assert "dur" not in history[-1]  # a kernel does not time its iterations
    assert history[:, "epoch"] == list(range(1, model.n_iter_[0] + 1))
    assert_allclose(history[-1, "train_loss"], (losses.sum() + (model.coef_**2).sum() / 4) / 300)


def test_progress_bar_and_sparse_form_change_nothing(capsys):
    X, y = simulate(100, 3)
    expected = Classifier().fit(X, y)
    assert_array_equal(Classifier(verbose=1).fit(sp.csr_array(X), y).coef_, expected.coef_)
    assert f"{expected.n_iter_[0]}/{expected.n_iter_[0]}" in capsys.readouterr().err


def test_hard_problems_continue_in_the_torch_solver(get_results):
    X, y = simulate(100, 3)
    collinear = np.c_[X, X[:, 0] - X[:, 1]]
    assert estimate_relative_gap(Classifier(alpha=0).fit(collinear, y), collinear, y) < 1e-6
    with pytest.warns(SeparationWarning, match="x3"):
        Classifier(alpha=0).fit(np.c_[X, y * (X[:, 0] > 1)], y)
    proved, separated = get_results()
    assert (proved.status, proved.methods[-1].executor) == (Status.CONVERGED, "torch")
    assert (separated.status, separated.separating_columns) == (Status.SEPARATED, (3,))


def test_max_iter_truncates_the_same_iterations(get_results):
    X, y = simulate(300, 8)
    expected = Classifier().fit(X, y)
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        truncated = Classifier(max_iter=1).fit(X, y)
    assert truncated.history_[:, "train_loss"] == expected.history_[:1, "train_loss"]
    assert_array_equal(Classifier(max_iter=29).fit(X, y).coef_, expected.coef_)
    assert {result.methods[0].executor for result in get_results()} == {"kernel"}
