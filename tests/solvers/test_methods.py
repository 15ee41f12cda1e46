"""Each solver method, initialization and quadratic model converges on its target problem."""

import numpy as np
import pytest
import torch
from hard_columns import make_timestamps
from reference_data import simulate
from reference_solver import estimate_relative_gap

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg.objective.curvature import MultinomialCurvature
from skl_torch_logreg.operators.pruning import PrunedCurvature
from skl_torch_logreg.solvers import selector

pytestmark = pytest.mark.usefixtures("torch_solver")

PROBLEMS = {
    "torch lbfgs diagonal": (lambda: simulate(4000, 300), {}),
    "torch lbfgs sampled Hessian": (lambda: simulate(40_000, 80, decay=1.0), {}),
    "torch lbfgs class blocks": (lambda: simulate(3000, 60, 8, decay=0.7), {}),
    "torch newton-cg class blocks": (lambda: simulate(900, 150, 12, decay=0.3), {"C": 1e4}),
    "torch newton-cg diagonal": (lambda: simulate(3000, 1500, density=0.01), {}),
    "torch newton-cholesky": (lambda: simulate(200, 5, 3), {}),
    "torch newton-cg exact block": (lambda: make_timestamps(0, 0, n_levels=7000), {}),
    "torch newton-cd-gram": (lambda: simulate(500, 20), {"l1_ratio": 1}),
    "torch newton-cd-gram exact": (
        lambda: make_timestamps(0, 5, duration=0.3, n_rows=2000),
        {"l1_ratio": 1},
    ),
}


@pytest.mark.parametrize("name", [str(candidate.method) for candidate in selector.METHODS])
def test_method_is_selected_and_converges(name, get_results):
    make_data, params = PROBLEMS[name]
    X, y = make_data()
    model = Classifier(**params).fit(X, y)
    (result,) = get_results()
    assert str(result.methods[-1]) == name
    assert model.solver_ == name.split()[1]
    assert model.optimality_gap_ <= 1e-6
    if X.shape[1] < 2000:
        assert estimate_relative_gap(model, X, y) <= model.optimality_gap_ + 1e-9


@pytest.mark.parametrize(
    ("shape", "l1_ratio"),
    [
        pytest.param({"n": 40_000, "d": 5}, 0, id="start from a sample"),
        pytest.param({"n": 40, "d": 500}, 0, id="start from the row space"),
        pytest.param({"n": 500, "d": 30, "decay": 1.0}, 1, id="active set"),
        pytest.param({"n": 3000, "d": 1500, "density": 0.01}, 0.5, id="implicit Hessian"),
        pytest.param({"n": 60, "d": 1500}, 1, id="working set"),
    ],
)
def test_shapes_with_special_handling_reach_the_optimum(shape, l1_ratio):
    X, y = simulate(**shape)
    assert estimate_relative_gap(Classifier(l1_ratio=l1_ratio).fit(X, y), X, y) <= 1e-6


@pytest.mark.parametrize(("dtype", "fit_intercept"), [(np.float32, True), (np.float64, False)])
@pytest.mark.usefixtures("two_threads")
def test_many_classes_with_a_weak_penalty_use_pruned_products(dtype, fit_intercept, spy):
    rng = np.random.default_rng(0)
    y, sample_weight = np.arange(9000) % 30, rng.uniform(0, 3, 9000)
    X = (rng.normal(size=(30, 120))[y] / 3 + rng.normal(size=(9000, 120))).astype(dtype)
    product_calls = spy(PrunedCurvature, "multiply_hessian")
    model = Classifier(C=30, fit_intercept=fit_intercept).fit(X, y, sample_weight)
    assert 0 < len(product_calls[-1][0].classes) < 9000 * 30 / 3
    assert estimate_relative_gap(model, X, y, sample_weight) <= model.optimality_gap_ <= 1e-5


def test_pruned_product_is_exact_at_zero_threshold():
    rng = np.random.default_rng(0)
    X, coefficient_matrix, sample_weight = (
        rng.normal(size=(50, 4)),
        rng.normal(size=(5, 3)),
        rng.uniform(1, 2, (50, 1)),
    )
    probabilities, X_with_intercept = rng.dirichlet(np.ones(3), 50), np.c_[X, np.ones(50)]
    curvature = MultinomialCurvature(
        torch.tensor(probabilities), torch.tensor(probabilities * sample_weight), None
    )
    actual = PrunedCurvature.from_curvature(curvature, 0.0, 150).multiply_hessian(
        torch.tensor(X), torch.tensor(coefficient_matrix)
    )
    logit_changes = X_with_intercept @ coefficient_matrix
    logit_hessian_product = (
        sample_weight
        * probabilities
        * (logit_changes - (probabilities * logit_changes).sum(1, keepdims=True))
    )
    np.testing.assert_allclose(actual, X_with_intercept.T @ logit_hessian_product)
    assert PrunedCurvature.from_curvature(curvature, 0.0, 149) is None
