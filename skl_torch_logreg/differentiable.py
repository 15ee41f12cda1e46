"""A ridge fit as a differentiable function of X, alpha and the sample weights.

At the optimum the objective's gradient is zero, whatever the inputs. By the implicit function
theorem, an input's gradient is therefore the derivative of `adjoint . objective_gradient`
with respect to that input, where `hessian @ adjoint` is minus the gradient of the outputs.
"""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from .estimators.convergence import emit_warning, format_list, warn_unless_converged
from .estimators.inputs import explain_numeric_errors
from .objective.tolerance import Tolerance
from .operators.hardware import is_float32_exact
from .operators.tensors import split_range
from .operators.threads import limit_threads
from .problem.adjoint import CPU_CHUNK_ENTRIES, AdjointSystem
from .problem.columns import Columns
from .problem.devices import disable_autocast
from .problem.problem_set import ProblemSet
from .problem.solve import solve
from .problem.solve_options import SolveOptions
from .problem.spec import ModelSpecification
from .problem.tensor_problems import TensorProblems

_MAX_ITERATIONS = 100
# An estimator's `tol` bounds the objective, whose error is quadratic in that of the parameters. The
# gradients' error is linear in it, and the inverse Hessian amplifies it along flat directions.
_FIT_TOL_FACTOR = 0.01


def fit_differentiable(
    X: Tensor,
    y: ArrayLike,
    alpha: float | Tensor = 1.0,
    sample_weight: ArrayLike | None = None,
    tol: float = 1e-4,
) -> tuple[Tensor, Tensor]:
    """Fit a ridge logistic regression, with gradients for `X`, `alpha` and `sample_weight`.

    The model is that of `TorchLogisticClassifier(alpha=alpha)`. Each argument is either shared by B
    problems, or has a first axis of length B. Only first derivatives are available: a backward
    pass with `create_graph=True` raises `NotImplementedError`.

    Parameters
    ----------
    X : dense tensor of shape (n, d) or (B, n, d)
        The features.
    y : tensor or array-like of shape (n,) or (B, n)
        The classes are its sorted distinct values. Each problem needs a row with a positive weight
        in every class.
    alpha : float, or tensor of shape () or (B,), default=1.0
        The strength of the ridge, which must be positive. Shape (B,) needs another argument with a
        problem axis.
    sample_weight : tensor or array-like of shape (n,) or (B, n), default=None
        At a weight of zero, the gradient is the derivative from the right.
    tol : float, default=1e-4
        About the relative error of the outputs and the gradients.

    Returns
    -------
    coef : tensor of shape (k, d) or (B, k, d)
        The coefficients. k is 1 for two classes, and otherwise the number of classes. They are on
        the device of `X`, in float32 if `X` is float32 or half precision, and otherwise in float64.
    intercept : tensor of shape (k,) or (B, k)
        The intercepts. With more than two classes, they sum to zero.

    Examples
    --------
    >>> import torch
    >>> from skl_torch_logreg import fit_differentiable
    >>> X, alpha = torch.tensor([[-1.0], [1.0]]), torch.tensor(1.0, requires_grad=True)
    >>> coef, intercept = fit_differentiable(X, [0, 1], alpha)
    >>> coef.sum().backward()
    >>> print(f"{coef.item():.3f} {alpha.grad:.3f}")
    0.675 -0.466
    """
    if not (isinstance(tol, Real) and 0 <= tol < math.inf):
        raise ValueError(f"tol must be a finite number that is not negative. Got {tol!r}.")
    problems = TensorProblems.read(X, y, alpha, sample_weight)
    coef, intercept = _RidgeFit.apply(
        problems.X, problems.alpha, problems.weights, problems, float(tol)
    )
    return coef.to(X.device), intercept.to(X.device)


class _RidgeFit(torch.autograd.Function):
    """Parameters are float64, of shape (problems, outputs, features + 1), with intercepts last."""

    @staticmethod
    def forward(
        ctx: Any,
        X: Tensor,
        alpha: Tensor,
        weights: Tensor | None,
        problems: TensorProblems,
        tol: float,
    ) -> tuple[Tensor, ...]:
        batch, common_alpha = problems.to_batch()
        spec = ModelSpecification(alpha=common_alpha, tol=_FIT_TOL_FACTOR * tol)
        with limit_threads():
            params = _fit_batch(batch, spec)
        # Tensors are kept only by `save_for_backward`, which detects in-place changes.
        ctx.save_for_backward(X, alpha, weights, params)
        ctx.batch, ctx.spec, ctx.tol = replace(batch, X=None), spec, tol
        outputs = params if problems.has_problem_axis else params[0]
        return tuple(
            output.to(X.dtype, copy=True, memory_format=torch.contiguous_format)
            for output in (outputs[..., :-1], outputs[..., -1])
        )

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "fit_differentiable has no second derivatives, so its backward pass does not "
                "support create_graph=True."
            )
        X, alpha, weights, params = ctx.saved_tensors
        # TF32 and bfloat16 products are too coarse for `tol`. Autograd casts X's gradient back.
        batch = replace(ctx.batch, X=(X if is_float32_exact(X.device) else X.double()).detach())
        coef_gradient, intercept_gradient = output_gradients
        with limit_threads(), disable_autocast(X.device):
            rhs = torch.cat((coef_gradient, intercept_gradient[..., None]), -1).view(params.shape)
            solution = _solve_adjoint(batch, ctx.spec, ctx.tol, params, rhs.double())
            # `batch` has each problem's objective multiplied by `ctx.spec.alpha / alpha`.
            adjoint = solution.div(alpha.view(-1, 1, 1)).mul_(-ctx.spec.alpha)
            needs_X, needs_alpha, needs_weights = ctx.needs_input_grad[:3]
            X_gradient = alpha_gradient = weight_gradient = None
            if needs_alpha:
                alpha_gradient = (adjoint * params)[..., :-1].sum((1, 2))
            if needs_X or needs_weights:
                X_gradient, weight_gradient = _compute_row_gradients(
                    batch, weights, params, adjoint, needs_X
                )
        return X_gradient, alpha_gradient, weight_gradient if needs_weights else None, None, None


def _fit_batch(batch: ProblemSet, spec: ModelSpecification) -> Tensor:
    X, layout = batch.X, batch.get_layout(spec)
    columns = Columns(layout.feature_count, None, None)

    def explain_error(index: int, error: Exception) -> None:
        with explain_numeric_errors(batch.get_problem(index, spec)[0], lambda: columns):
            raise error

    options = SolveOptions(X.device, _MAX_ITERATIONS, on_error=explain_error)
    solutions = solve(batch, spec, np.array([spec.alpha]), options)
    params = np.empty((batch.count, layout.output_count, layout.feature_count + 1))
    if solutions.batch is not None:
        params = solutions.batch.params[:, 0]
    for (index, _), result in solutions.torch_results.items():
        warn_unless_converged(result, columns, _MAX_ITERATIONS)
        params[index] = solutions.get_model(index, 0)
    if layout.output_count > 1:
        params[..., -1] -= params[..., -1].mean(1, keepdims=True)
    return torch.from_numpy(params).to(X.device)


def _solve_adjoint(
    batch: ProblemSet, spec: ModelSpecification, tol: float, params: Tensor, rhs: Tensor
) -> Tensor:
    if batch.class_count > 2:  # the parameters sum to zero over the classes, for all inputs
        rhs = rhs - rhs.mean(1, keepdim=True)
    system = AdjointSystem(batch, spec, Tolerance(tol**2), params, rhs)
    with torch.inference_mode():
        solution, has_converged = system.solve()
    if not has_converged.all():
        indices = format_list(list(map(str, np.flatnonzero(~has_converged))))
        emit_warning(
            f"The backward pass of fit_differentiable did not reach tol={tol} in problem "
            f"{indices}, so the gradients are inexact. Standardise X, or use a larger alpha.",
            ConvergenceWarning,
        )
    return solution


def _compute_row_gradients(
    batch: ProblemSet, weights: Tensor | None, params: Tensor, adjoint: Tensor, needs_X: bool
) -> tuple[Tensor | None, Tensor]:
    """The gradients of X, if `needs_X`, and of the sample weights."""
    X, vectors = batch.X, torch.cat((params, adjoint), 1).to(batch.X.dtype)
    # A shared X takes all the problems' vectors in one product, which also sums their gradients.
    coef = vectors[..., :-1].reshape(*X.shape[:-2], -1, X.shape[-1])
    products = (coef @ X.mT).view(*vectors.shape[:2], -1).add_(vectors[..., -1:])
    logits, logit_changes = products.double().mT.chunk(2, -1)
    loss = replace(batch, weights=None).create_loss(X.device)
    residual = loss.compute_value_and_residual(logits)[1]
    weight_gradient = (residual * logit_changes).sum(-1)
    if not needs_X:
        return None, weight_gradient
    residual_changes = loss.compute_curvature(logits).multiply(logit_changes)
    multipliers = torch.cat((residual_changes.mT, residual.mT), 1)
    if weights is not None:
        multipliers *= weights[:, None]
    multipliers = multipliers.to(X.dtype).view(*coef.shape[:-1], -1).mT
    return _multiply_by_row_blocks(multipliers, coef), weight_gradient


def _multiply_by_row_blocks(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for a short inner axis. On the CPU, writing the result is the main cost."""
    shape, block_rows = (*left.shape[:-1], right.shape[-1]), CPU_CHUNK_ENTRIES // right.shape[-1]
    if not left.is_cpu or math.prod(shape) <= CPU_CHUNK_ENTRIES:
        return left @ right
    # NumPy requests huge pages for a large array. BLAS writes each block twice, in cache.
    output = torch.from_numpy(np.empty(shape, f"f{left.element_size()}"))
    for rows in split_range(shape[-2], block_rows):
        torch.matmul(left[..., rows, :], right, out=output[..., rows, :])
    return output
