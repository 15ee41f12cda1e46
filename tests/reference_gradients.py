"""Random problems with extreme settings, and their exact gradients, for `fit_differentiable`."""

import numpy as np
import torch
from torch.nn.functional import one_hot, pad

from skl_torch_logreg import fit_differentiable

# (rows, features, classes)
SHAPES = [
    (25, 64, 5),
    (25, 300, 3),
    (60, 400, 2),
    (100, 5, 2),
    (100, 40, 10),
    (200, 20, 2),
    (300, 60, 5),
    (500, 200, 2),
    (2000, 30, 6),
    (3000, 50, 2),
    (20_000, 60, 2),
]
ERROR_NAMES = "parameters", "X", "sample_weight", "alpha", "alpha_without_cancellation"


def draw_problems(seed):
    """X, y, alpha, weights, and the gradient of the parameters. X has a problem axis."""
    rng = np.random.default_rng(seed)
    row_count, feature_count, class_count = SHAPES[rng.integers(len(SHAPES))]
    problem_count = 1 if row_count > 1000 else rng.choice([1, 3])
    y, separation = np.arange(row_count) % class_count, rng.choice([1, 3, 8])
    means = rng.normal(0, separation / feature_count**0.5, (class_count, feature_count))
    X = rng.normal(size=(problem_count, row_count, 8)) @ rng.normal(size=(8, feature_count)) / 3
    X += means[y] + rng.normal(size=X.shape)
    match rng.choice(["standard", "unscaled", "offset", "collinear"]):
        case "unscaled":
            X *= 10 ** rng.uniform(-2, 2, feature_count)
        case "offset":
            X += rng.normal(0, 10, feature_count)
        case "collinear":
            X[..., :4] = 100 * X[..., :1] + X[..., :4] * 10 ** rng.uniform(-2, 0)
    output_shape = problem_count, 1 if class_count == 2 else class_count, feature_count + 1
    arrays = (
        X.astype(rng.choice(["float32", "float64"])),
        y,
        np.full(problem_count, 10 ** rng.uniform(-6, 6)),
        rng.uniform(0.5, 1.5, (problem_count, row_count)),
        rng.normal(size=output_shape),
    )
    return tuple(map(torch.from_numpy, arrays))


def solve_by_newton(X, y, alpha, weights, output_gradient):
    """The optimum, the gradients of X, the weights and alpha, and a typical size of the last."""
    (output_count, width), class_count = output_gradient.shape, int(y.max()) + 1
    is_other = 1.0 - one_hot(y).double()

    def compute_logits(params, X):
        return pad(X @ params[:, :-1].T + params[:, -1], (int(class_count == 2), 0))

    def compute_objective(params):
        logits = compute_logits(params, X)
        log_odds = (logits + is_other.log()).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]
        losses = torch.logaddexp(log_odds, torch.zeros_like(log_odds))
        return weights @ losses + alpha * params[:, :-1].square().sum() / 2

    def compute_gradient(params, X, weights, alpha):
        others = compute_logits(params, X).softmax(1) * is_other
        residuals = (others - (1 - is_other) * others.sum(1, keepdim=True))[:, -output_count:]
        ridge_gradient = pad(alpha * params[:, :-1], (0, 1))
        return (residuals.T * weights) @ pad(X, (0, 1), value=1.0) + ridge_gradient

    def solve_hessian(params, rhs):
        probabilities, design = compute_logits(params, X).softmax(1), pad(X, (0, 1), value=1.0)
        edges = probabilities[:, :, None] * probabilities[:, None] * (1 - torch.eye(class_count))
        curvatures = (edges.sum(2).diag_embed() - edges)[:, -output_count:, -output_count:]
        weighted = torch.einsum("n,nab,ni->naib", weights, curvatures, design)
        hessian = torch.tensordot(weighted, design, ([0], [0]))
        if output_count > 1:  # constrains the sum of the intercepts
            hessian[:, -1, :, -1] += hessian[0, -1, 0, -1].item()
        hessian = hessian.view(output_count * width, -1)
        hessian.diagonal().view(output_count, width)[:, :-1] += alpha
        scales = hessian.diagonal().rsqrt()
        solution = torch.linalg.solve(hessian * scales * scales[:, None], rhs.flatten() * scales)
        return (solution * scales).view_as(rhs)

    params, decrease, value = torch.zeros_like(output_gradient), 1.0, 1.0
    for _ in range(300):
        gradient, value = compute_gradient(params, X, weights, alpha), compute_objective(params)
        step = solve_hessian(params, gradient)
        decrease = (gradient * step).sum()
        while decrease > 1e-9 * value and not compute_objective(params - step) < value:
            step /= 2
        params = params - step
        if decrease < 1e-17 * value:
            break
    assert decrease < 1e-17 * value
    inputs = [tensor.clone().requires_grad_() for tensor in (X, weights, alpha)]
    adjoint = solve_hessian(params, -output_gradient)
    gradients = torch.autograd.grad((compute_gradient(params, *inputs) * adjoint).sum(), inputs)
    tangent = solve_hessian(params, pad(params[:, :-1], (0, 1)))
    return params, *gradients, tangent.norm() * output_gradient.square().mean().sqrt()


def solve_reference(X, y, alpha, weights, output_gradient):
    """A ridge is invariant to rotations. On principal axes, the Hessian is well-conditioned."""
    X = X.double()
    means = X.mean(0)
    axes = torch.linalg.svd(X - means, full_matrices=X.shape[1] > len(X))[2].T
    if len(output_gradient) > 1:
        output_gradient = output_gradient - output_gradient.mean(0)
    coef_gradient, intercept_gradient = output_gradient[:, :-1], output_gradient[:, -1:]
    rotated = torch.cat(
        ((coef_gradient - intercept_gradient * means) @ axes, intercept_gradient), 1
    )
    params, X_gradient, *rest = solve_by_newton((X - means) @ axes, y, alpha, weights, rotated)
    coef = params[:, :-1] @ axes.T
    return torch.cat((coef, params[:, -1:] - coef @ means[:, None]), 1), X_gradient @ axes.T, *rest


def compute_errors(seed):
    """The largest relative errors over a seed's problems, by the names in `ERROR_NAMES`.

    The gradient of alpha is one inner product, which can be near zero by chance. The last error is
    relative to its root mean square over all directions of the parameters' gradient.
    """
    X, y, alpha, weights, output_gradient = draw_problems(seed)
    references = map(solve_reference, X, [y] * len(X), alpha, weights, output_gradient)
    *expected, typical_size = map(torch.stack, zip(*references, strict=True))
    inputs = [tensor.requires_grad_() for tensor in (X, weights, alpha)]
    coef, intercept = fit_differentiable(X, y, alpha, weights)
    params = torch.cat((coef, intercept[..., None]), -1)
    actual = params.detach(), *torch.autograd.grad((params * output_gradient).sum(), inputs)
    errors = [
        (value - reference).reshape(len(X), -1).norm(dim=1)
        / reference.reshape(len(X), -1).norm(dim=1)
        for value, reference in zip(actual, expected, strict=True)
    ]
    errors.append((actual[-1] - expected[-1]).abs() / typical_size)
    return {name: error.max().item() for name, error in zip(ERROR_NAMES, errors, strict=True)}
