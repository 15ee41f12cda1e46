"""`fit_differentiable` against finite differences and unrolled Newton steps; `fit`'s warning."""

import numpy as np
import pytest
import torch
from mock_gpu import install_mock_gpu
from reference_gradients import compute_errors, solve_reference
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy, pad
from torch.testing import assert_close

from skl_torch_logreg import (
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    differentiable,
    fit_differentiable,
    fit_many,
)
from skl_torch_logreg.problem import adjoint


def simulate(row_count, feature_count, class_count, stacked=""):
    """X, y, alpha and weights. Those whose initial is in `stacked` have three problems."""
    torch.manual_seed(0)
    X_axis, alpha_axis, weight_axis = ((3,) * (initial in stacked) for initial in "Xaw")
    X = torch.randn(*X_axis, row_count, feature_count, dtype=torch.float64) + 0.5
    y = torch.arange(row_count) % class_count
    if "y" in stacked:
        y = torch.stack([y[torch.randperm(row_count)] for _ in range(3)])
    alpha = torch.rand(alpha_axis, dtype=torch.float64) * 2 + 0.2
    return X, y, alpha, torch.rand(*weight_axis, row_count, dtype=torch.float64) + 0.5


def fit_by_unrolled_newton(X, y, alpha, weights):
    """Newton's method by autograd alone. At the optimum, one more step has its derivatives."""
    class_count = int(y.max()) + 1
    shape = (1 if class_count == 2 else class_count, X.shape[1] + 1)

    def compute_objective(params):
        params = params.view(shape)
        logits = pad(X @ params[:, :-1].T + params[:, -1], (int(class_count == 2), 0))
        penalty = alpha * params[:, :-1].square().sum() / 2
        constraint = params[:, -1].sum() ** 2 * (class_count > 2)
        return cross_entropy(logits, y, reduction="none") @ weights + penalty + constraint

    params = X.new_zeros(shape).flatten()
    for _ in range(12):
        params = params.detach().requires_grad_()
        hessian = torch.autograd.functional.hessian(compute_objective, params, vectorize=True)
        (gradient,) = torch.autograd.grad(compute_objective(params), params, create_graph=True)
        params = params.detach() - torch.linalg.solve(hessian, gradient)
    assert gradient.abs().max() < 1e-9
    return params.view(shape)[:, :-1], params.view(shape)[:, -1]


def fit_reference(X, y, alpha, weights):
    if (X.ndim, y.ndim, alpha.ndim, weights.ndim) == (2, 1, 0, 1):
        return fit_by_unrolled_newton(X, y, alpha, weights)
    stacks = X.expand(3, -1, -1), y.expand(3, -1), alpha.expand(3), weights.expand(3, -1)
    return tuple(map(torch.stack, zip(*map(fit_by_unrolled_newton, *stacks), strict=True)))


def compute_gradients(fit, X, y, alpha, weights, **options):
    """The outputs, and the gradients of a nonlinear function of them."""
    X, alpha, weights = inputs = [value.clone().requires_grad_() for value in (X, alpha, weights)]
    outputs = fit(X, y, alpha, weights, **options)
    loss = sum((output.flatten() + torch.arange(output.numel())).sin().sum() for output in outputs)
    return [*(output.detach() for output in outputs), *torch.autograd.grad(loss, inputs)]


def assert_relatively_close(actual, expected, tolerance):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert actual_value.shape == expected_value.shape
        assert (actual_value - expected_value).norm() <= tolerance * expected_value.norm()


@pytest.fixture(params=["cholesky", "conjugate_gradients", "single"])
def adjoint_solver(request, set_options):
    """Selects the method of the backward pass, which otherwise depends on the problem's size."""
    if request.param != "cholesky":
        set_options(adjoint_cg_costs=(0, 0))
    if request.param == "single":
        set_options(max_batched_adjoint_work=0)


@pytest.mark.parametrize("stacked", ["", "Xyaw", "ya"])
@pytest.mark.parametrize("shape", [(9, 2), (4, 7)])
@pytest.mark.parametrize("class_count", [2, 3])
def test_gradcheck_passes_at_default_tolerance(class_count, shape, stacked):
    X, y, alpha, weights = simulate(*shape, class_count, stacked)
    inputs = [value.requires_grad_() for value in (X, alpha, weights)]
    assert torch.autograd.gradcheck(lambda X, *rest: fit_differentiable(X, y, *rest), inputs)


@pytest.mark.parametrize("stacked", ["", "X", "yw", "Xyaw"])
@pytest.mark.parametrize("shape", [(40, 4), (8, 14)])
@pytest.mark.parametrize("class_count", [2, 4])
def test_gradients_match_reference_with_zero_weights_and_duplicate_rows(
    class_count, shape, stacked, adjoint_solver
):
    X, y, alpha, weights = simulate(*shape, class_count, stacked)
    X[..., 1, :], X[..., 2, :], weights[..., 0] = X[..., 3, :], 0.0, 0.0
    actual = compute_gradients(fit_differentiable, X, y, alpha, weights, tol=1e-8)
    assert_relatively_close(actual, compute_gradients(fit_reference, X, y, alpha, weights), 1e-5)
    assert not actual[2][..., 0, :].any()


@pytest.mark.parametrize("shape", [(60, 5), (9, 20)])
@pytest.mark.parametrize("class_count", [2, 3])
def test_column_offsets_and_scales_keep_gradients_accurate(class_count, shape, adjoint_solver):
    X, y, alpha, weights = simulate(*shape, class_count)
    X[:, 0] *= 1e3
    offsets = torch.full_like(X[0], 1e4)

    def fit_with_offsets(X, *arguments):
        coef, intercept = fit_differentiable(X + offsets, *arguments, tol=1e-7)
        return coef, intercept + coef @ offsets

    actual = compute_gradients(fit_with_offsets, X, y, alpha, weights)
    assert_relatively_close(actual, compute_gradients(fit_reference, X, y, alpha, weights), 1e-4)


@pytest.mark.parametrize("shape", [(6000, 200, 2), (4000, 60, 6), (300, 4000, 2)])
def test_large_float32_gradients_match_finite_differences(shape):
    X, y, alpha, weights = simulate(*shape)
    X[:, 1:] += X[:, :1] + 0.05 * y[:, None]
    target = torch.randn(1 if shape[2] == 2 else shape[2], shape[1], dtype=torch.float64)
    X_float32 = X.float().requires_grad_()
    coef = fit_differentiable(X_float32, y, alpha, weights)[0]
    (coef * target).sum().backward()
    step = 1e-2 * X_float32.grad.double() / X_float32.grad.norm()
    upper, lower = (fit_differentiable(X + s, y, alpha, weights, 1e-8)[0] for s in (step, -step))
    assert coef.dtype == torch.float32
    expected = ((upper - lower) * target).sum().item() / 2
    assert (X_float32.grad * step).sum().item() == pytest.approx(expected, rel=1e-2)


# An estimator's default tolerance leaves an error of 2% to 40% in the first ten seeds.
@pytest.mark.parametrize("seed", [35, 65, 351, 371, 372, 381, 390, 537, 549, 598, *range(10)])
def test_default_tolerance_is_accurate_at_extreme_settings(seed):
    errors = compute_errors(seed)
    assert errors.pop("alpha") < 2e-2
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize("class_count", [2, 3])
def test_nearly_collinear_columns_keep_gradients_accurate(class_count, adjoint_solver):
    X, y, _, weights = simulate(200, 6, class_count)
    X[:, :3] = 1e4 * X[:, :1] + 1e-3 * X[:, :3]
    alpha = torch.tensor(1e-5, dtype=torch.float64)
    output_gradient = torch.randn(1 if class_count == 2 else class_count, 7, dtype=torch.float64)
    expected = solve_reference(X, y, alpha, weights, output_gradient)[1:4]
    inputs = [value.requires_grad_() for value in (X, weights, alpha)]
    gradients = output_gradient[:, :-1], output_gradient[:, -1]
    actual = torch.autograd.grad(fit_differentiable(X, y, alpha, weights), inputs, gradients)
    assert_relatively_close(actual, expected, 1e-3)


@pytest.mark.parametrize("class_count", [2, 3])
def test_model_matches_scikit_learn(class_count, torch_solver):
    X, y, _, weights = simulate(50, 3, class_count)
    labels = np.array(["c", "a", "b"])[y]
    expected = LogisticRegression(alpha=2.0, solver="newton-cg", tol=1e-10)
    expected.fit(X.numpy(), labels, weights.numpy())
    coef, intercept = fit_differentiable(X, labels, 2, weights.tolist())
    assert_close(coef.numpy(), expected.coef_)
    assert_close(intercept.numpy(), expected.intercept_)


def test_chunks_of_problems_give_the_same_gradients(monkeypatch):
    problem = simulate(8, 14, 3, "Xyaw")
    expected = compute_gradients(fit_differentiable, *problem)
    monkeypatch.setattr(adjoint, "CPU_CHUNK_ENTRIES", 250)
    monkeypatch.setattr(differentiable, "CPU_CHUNK_ENTRIES", 50)
    assert_relatively_close(compute_gradients(fit_differentiable, *problem), expected, 1e-10)


def test_half_precision_under_autocast_is_fitted_in_float32():
    X, *rest = simulate(8, 14, 3, "X")
    expected = compute_gradients(fit_differentiable, X.bfloat16().double(), *rest)
    with torch.autocast("cpu"):
        actual = compute_gradients(fit_differentiable, X.bfloat16(), *rest)
    assert (actual[0].dtype, actual[2].dtype) == (torch.float32, torch.bfloat16)
    assert_relatively_close(actual, expected, 1e-2)


@pytest.mark.parametrize("stacked", ["", "w", "Xyaw"])
@pytest.mark.parametrize("shape", [(30, 4, 2), (8, 14, 3)])
def test_gpu_gradients_match_cpu(shape, stacked, adjoint_solver):
    def run_passes(X, y, alpha, weights):
        """`Tensor.backward` would suspend the mock, so this calls the graph's node directly."""
        inputs = [value.clone().requires_grad_() for value in (X, alpha, weights)]
        coef, intercept = fit_differentiable(inputs[0], y, *inputs[1:], tol=1e-7)
        with torch.no_grad():
            return [coef.detach(), *coef.grad_fn.apply(coef.cos(), intercept.cos())[:3]]

    X, y, alpha, weights = simulate(*shape, stacked)
    expected = run_passes(X, y, alpha, weights)
    with install_mock_gpu():
        actual = run_passes(X.cuda(), y.cuda(), alpha, weights.cuda())
        assert all(value.is_cuda for value in actual)
        actual = [value.cpu() for value in actual]
    assert_relatively_close(actual, expected, 1e-5)


@pytest.mark.parametrize("shape", [(20, 3, 3), (20, 3, 2), (8, 14, 3)])
def test_zero_and_infinite_output_gradients_affect_only_their_problem(shape, adjoint_solver):
    X, y, alpha, _ = simulate(*shape, "X")
    coef = fit_differentiable(X.requires_grad_(), y, alpha)[0]
    coef.backward(coef.detach() * torch.tensor([0.0, torch.inf, 1.0])[:, None, None])
    assert not X.grad[0].any()
    assert not X.grad[1].isfinite().any()
    assert X.grad[2].isfinite().all() and X.grad[2].any()


def test_inexact_backward_pass_warns(set_options):
    set_options(max_batched_adjoint_work=0)
    set_options(max_adjoint_iterations=0)
    with pytest.warns(ConvergenceWarning, match="backward pass .* problem 0"):
        compute_gradients(fit_differentiable, *simulate(20, 3, 2))


def test_second_derivatives_and_modified_inputs_raise():
    X, y, alpha, _ = simulate(20, 3, 2)
    loss = fit_differentiable(X, y, alpha.requires_grad_())[0].sum()
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(loss, alpha, create_graph=True)
    X += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.ones((4, 2))}, "X must be a tensor"),
        ({"X": torch.ones(4, 2).to_sparse()}, "X must be dense"),
        ({"X": torch.ones(4)}, r"shape \(n, d\) or \(B, n, d\)"),
        ({"X": torch.eye(4).log()}, r"NaN or infinity, first at index \(0, 1\)"),
        ({"y": [0, 1, 0]}, r"y must have shape \(4,\) or \(B, 4\)"),
        ({"y": [0, 1, 0, np.nan]}, "y contains NaN"),
        ({"y": [0.1, 0.2, 0.3, 0.4]}, "y must hold class labels"),
        ({"y": [1, 1, 1, 1]}, "at least 2 classes"),
        ({"y": [[0, 1, 2, 2], [0, 1, 1, 1]]}, "Class 2 has no row .* in problem 1"),
        ({"alpha": 0.0}, "alpha must be positive"),
        ({"alpha": torch.tensor([1.0, torch.nan])}, "alpha must be positive"),
        ({"alpha": torch.ones(2, 2)}, r"alpha must have shape \(\) or \(B,\)"),
        ({"alpha": [torch.ones(())]}, "torch.stack"),
        ({"alpha": "strong"}, "alpha must be numeric"),
        ({"alpha": [1, 2], "sample_weight": torch.ones(3, 4)}, "numbers of problems differ"),
        ({"sample_weight": [1, 1, -1, 1]}, "sample_weight must be finite and not negative"),
        ({"sample_weight": [1, 0, 1, 0]}, "Class 1 has no row with a positive weight"),
        ({"tol": -1}, "tol must be"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_differentiable(**{"X": torch.eye(4), "y": [0, 1, 0, 1]} | arguments)


FIT_FUNCTIONS = {
    "fit": lambda *data: TorchLogisticClassifier().fit(*data),
    "ordinal": lambda *data: TorchOrdinalClassifier().fit(*data),
    "search": lambda *data: TorchLogisticClassifierCV(alphas=2, cv=2).fit(*data),
    "partial_fit": lambda X, y, weights: TorchLogisticClassifier().partial_fit(
        X, y, [0, 1], weights
    ),
    "later_chunk": lambda X, y, weights: (
        TorchLogisticClassifier().fit(X.detach(), y).partial_fit(X, y, None, weights)
    ),
    "multilabel": lambda X, y, weights: TorchLogisticClassifier(target_type="multilabel").fit(
        X, torch.stack((y, 1 - y), 1), weights
    ),
    "multilabel_search": lambda X, y, weights: TorchLogisticClassifierCV(
        alphas=2, cv=2, target_type="multilabel"
    ).fit(X, torch.stack((y, 1 - y), 1), weights),
    "shards": lambda X, *rest: TorchLogisticClassifier().fit([X[:9].detach(), X[9:]], *rest),
    "fit_many": lambda X, y, weights: fit_many(
        TorchLogisticClassifier(), [X, X[:, 1:]], y, weights
    ),
}


@pytest.mark.parametrize("argument", ["X", "sample_weight"])
@pytest.mark.parametrize("name", FIT_FUNCTIONS)
def test_fit_warns_once_if_input_requires_grad(name, argument):
    X, y, _, weights = simulate(30, 3, 2)
    (X if argument == "X" else weights).requires_grad_()
    with pytest.warns(UserWarning, match=f"{argument} requires grad.*fit_differentiable") as record:
        FIT_FUNCTIONS[name](X, y, weights)
    assert len(record) == 1


def test_predictions_and_fits_without_grad_mode_do_not_warn(recwarn):
    X, y, _, weights = simulate(30, 3, 2)
    with torch.no_grad():
        model = TorchLogisticClassifier().fit(X.requires_grad_(), y, weights.requires_grad_())
    model.predict_proba(X)
    assert not recwarn.list
