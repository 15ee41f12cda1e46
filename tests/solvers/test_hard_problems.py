"""Random problems with known numerical difficulties, checked against the reference solver."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from random_problems import make_random_problem
from reference_solver import estimate_relative_gap
from scipy.optimize import minimize_scalar
from sklearn.linear_model import LogisticRegression

from skl_torch_logreg import SeparationWarning, TorchLogisticClassifier, TorchLogisticClassifierCV
from skl_torch_logreg.objective.penalty import Penalty
from skl_torch_logreg.solvers.newton_system import FreeSetSystem
from skl_torch_logreg.solvers.proximal.explicit import ActiveSet

SEEDS = {
    "wide, with offsets and no intercept": 20769,
    "multiclass, with offsets and no intercept": 11485,
    "lasso with the signal between two near duplicates": 11224,
    "weak elastic net, nearly flat along the classes' common shift": 11330,
    "elastic net on a duplicate column": 20784,
    "elastic net in float32 on huge columns": 10145,
    "elastic net on wide data with extreme column scales": 10139,
    "lasso, where the intercept's gradient masks a column far from zero": 30817,
    "multiclass elastic net with such a column": 31443,
    "many classes, and a duplicate column that differs by an offset and its rounding": 31565,
    "many classes, and a float32 column copied in other units": 30480,
    "near duplicates among columns that look independent": 60171,
    "near duplicates whose difference a float32 Hessian rounds away": 61631,
    "offsets and no intercept, where the ridge is the only curvature left": 60858,
    "lasso on a column whose one row is saturated": 50123,
    "multiclass lasso whose final decrease is along a flat direction": 90477,
    "nearly separable and wide, where the diagonal overstates the curvature": 101668,
    "weak lasso on hundreds of correlated columns": 21134,
}


@pytest.mark.parametrize("name", SEEDS)
def test_default_fit_reaches_the_optimum(name):
    X, y, sample_weight, params, _ = make_random_problem(SEEDS[name])
    model = TorchLogisticClassifier(**params).fit(X, y, sample_weight)
    assert estimate_relative_gap(model, X, y, sample_weight) - 1e-10 <= model.optimality_gap_
    assert model.optimality_gap_ <= (1e-5 if X.dtype == np.float32 else 1e-6)


def test_an_unbounded_step_from_saturated_rows_does_not_terminate_the_fit():
    X, y, sample_weight, params, _ = make_random_problem(20150)
    with pytest.warns(SeparationWarning):
        model = TorchLogisticClassifier(**params).fit(X, y, sample_weight)
    assert estimate_relative_gap(model, X, y, sample_weight) <= 1e-5


@pytest.mark.parametrize("seed", [51607, 61531])
def test_separation_is_detected_despite_cancellation(seed):
    X, y, sample_weight, params, _ = make_random_problem(seed)
    with pytest.warns(SeparationWarning):
        assert TorchLogisticClassifier(**params).fit(X, y, sample_weight).score(X, y) == 1


@pytest.mark.parametrize("seed", range(30))
def test_quadratic_model_meets_its_optimality_conditions(seed):
    """Ill-conditioned, with duplicate columns, unpenalised parameters, and sometimes bounds."""
    rng = np.random.default_rng(seed)
    n_params = rng.integers(3, 80)
    design = (
        rng.normal(size=(2 * n_params, n_params))
        * np.logspace(0, -3, n_params)
        @ rng.normal(size=(n_params,) * 2)
    )
    design[:, 1] = design[:, 0]
    hessian, gradient = design.T @ design, design.T @ rng.normal(size=len(design))
    lasso = 10 ** rng.uniform(-3, 0) * (rng.random(n_params) < 0.9)
    lower, upper = (-0.5, 2.0) if seed % 2 else (-np.inf, np.inf)
    bounds = tuple(torch.from_numpy(np.full(n_params, bound)) for bound in (lower, upper))
    zeros = torch.zeros(n_params, dtype=torch.float64)
    penalty = Penalty(zeros, torch.from_numpy(lasso), bounds)
    system = FreeSetSystem(torch.tensor(hessian))
    actual = ActiveSet(penalty, system, zeros, torch.tensor(gradient)).minimize(0.0, True).numpy()
    gradient_step = actual - (gradient + hessian @ actual)
    fixed_point = (np.sign(gradient_step) * np.maximum(abs(gradient_step) - lasso, 0)).clip(
        lower, upper
    )
    assert_allclose(actual, fixed_point, atol=1e-7)


@pytest.mark.parametrize("n_classes", [3, 4, 7])
@pytest.mark.parametrize(("ridge", "lasso"), [(1.0, 0.0), (0.0, 1.0), (1.0, 1.0), (0.1, 3.0)])
@pytest.mark.parametrize("upper_bound", [np.inf, 2.0])
def test_optimal_class_shift_minimizes_the_penalty(n_classes, ridge, lasso, upper_bound):
    coefficient_matrix = np.random.default_rng(0).uniform(-1, 2, (20, n_classes))
    params = torch.from_numpy(coefficient_matrix.ravel())
    ridges, lassos, *bounds = (
        torch.full_like(params, v) for v in (ridge, lasso, -1.0, upper_bound)
    )
    shifted = params + Penalty(ridges, lassos, tuple(bounds)).compute_optimal_class_shifts(
        params, n_classes
    )

    def compute_penalty(shift, row):
        return ridge * np.square(row + shift).sum() / 2 + lasso * abs(row + shift).sum()

    for row, actual in zip(coefficient_matrix, shifted.view(20, -1).numpy(), strict=True):
        shift_bounds = -1 - row.min(), min(upper_bound, 9) - row.max()
        assert (
            compute_penalty(0, actual)
            <= minimize_scalar(compute_penalty, bounds=shift_bounds, args=(row,)).fun + 1e-12
        )
        assert np.ptp(actual - row) < 1e-14
        assert -1 - 1e-14 <= actual.min() <= actual.max() <= upper_bound + 1e-14


@pytest.mark.parametrize("shape", [(200, 5), (2000, 600)], ids=["explicit", "implicit"])
def test_warm_start_zeroes_the_coefficients_of_an_empty_column(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = (X[:, :3] * 2 + rng.gumbel(size=(len(X), 3))).argmax(1)
    model = TorchLogisticClassifier(l1_ratio=1.0, warm_start=True).fit(X, y)
    assert model.coef_[:, 0].any()
    X[:, 0] = 0
    assert not model.fit(X, y).coef_[:, 0].any()
    assert estimate_relative_gap(model, X, y, None) <= 1e-6


def test_coefficient_is_zero_for_a_column_that_is_empty_in_the_fold():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    y = X[:, 0] + X[:, 1] + rng.logistic(size=200) > 0
    X[100:, 0] = 0
    first, second = np.arange(100), np.arange(100, 200)
    folds = [(first, second), (second, first)]
    search = TorchLogisticClassifierCV(Cs=[1.0, 10.0], l1_ratios=[1.0], cv=folds).fit(X, y)
    assert search.coefs_paths_[0, ..., 0].all()
    assert not search.coefs_paths_[1, ..., 0].any()


@pytest.mark.parametrize("scale", [1.0, 1e-45, 1e45])
def test_float64_beyond_the_range_of_float32_products(scale):
    """Many-class fits try float32 products. `X * scale` with `C=scale**-2` is equivalent."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 40))
    y = (X[:, :10] + rng.gumbel(size=(4000, 10))).argmax(1)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    model = TorchLogisticClassifier(C=scale**-2).fit(X * scale, y)
    assert model.coef_.dtype == np.float64
    assert_allclose(model.coef_ * scale, expected.coef_, atol=1e-3)
