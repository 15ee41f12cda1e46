"""Estimates the optimality gap of a fitted model, independently of the package.

The objective is differentiated by autograd and minimized by SciPy's L-BFGS-B in whitened
coordinates, starting from the model. The result is a lower bound on the true gap: zero means that
no point with a lower objective was found.
"""

import numpy as np
import scipy.sparse as sp
import torch
from scipy.optimize import minimize

LBFGSB_OPTIONS = {"maxiter": 60, "ftol": 1e-15, "gtol": 0}


def get_alpha(model):
    return model.alpha if isinstance(model.C, str) else 1 / model.C


class ReferenceProblem:
    """The parameters are `coef_` in row-major order, then the intercepts."""

    def __init__(self, model, X, y, sample_weight=None):
        self.epsilon = np.finfo(np.float32 if X.dtype == np.float32 else float).eps
        X = np.asarray(X.toarray() if sp.issparse(X) else X, float)
        self.is_ordinal = hasattr(model, "thresholds_")
        self.is_firth = getattr(model, "firth", False)
        has_intercept = self.is_ordinal or model.fit_intercept
        self.mean_magnitudes, center = abs(X).mean(0), X.mean(0) * has_intercept
        self.X, self.y = torch.tensor(X - center), torch.tensor(np.unique(y, False, True)[1])
        self.sample_weight = torch.tensor(
            np.ones(len(X)) if sample_weight is None else sample_weight * 1.0
        )
        coef = np.atleast_2d(model.coef_).astype(float)
        intercepts = (-model.thresholds_ if self.is_ordinal else model.intercept_) + coef @ center
        self.shape, self.initial_params = (
            coef.shape,
            np.r_[coef.ravel(), intercepts[: 999 * has_intercept]],
        )
        penalty_factor = 1.0 if model.penalty_factor is None else model.penalty_factor
        strength = self.broadcast_to_params(penalty_factor, 0.0) * get_alpha(model)
        self.lasso, self.ridge = strength * model.l1_ratio, strength * (1 - model.l1_ratio)
        lower, upper = model.bounds or (None, None)
        self.lower = self.broadcast_to_params(-np.inf if lower is None else lower, -np.inf)
        self.upper = self.broadcast_to_params(np.inf if upper is None else upper, np.inf)

    def broadcast_to_params(self, coef_values, intercept_value):
        coef = np.broadcast_to(coef_values, self.shape).ravel()
        return np.r_[coef, np.full(len(self.initial_params) - len(coef), intercept_value)]

    def compute_logits(self, params):
        n_coefs = np.prod(self.shape)
        logits = self.X @ params[:n_coefs].view(self.shape).T
        return logits + params[n_coefs:] if len(params) > n_coefs else logits

    def compute_losses(self, logits):
        log_sigmoid, pad = torch.nn.functional.logsigmoid, torch.nn.functional.pad
        if self.is_ordinal:
            padded_logits = pad(pad(logits, (1, 0), value=1e30), (0, 1), value=-1e30)
            a, b = (padded_logits.gather(1, self.y[:, None] + k)[:, 0] for k in (0, 1))
            return -log_sigmoid(a) - log_sigmoid(-b) - (-(b - a).expm1()).log()
        logits = pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
        other_class_logits = (logits - logits.gather(1, self.y[:, None])).scatter(
            1, self.y[:, None], -1e30
        )
        return -log_sigmoid(-other_class_logits.logsumexp(1))

    def compute_firth_penalty(self, logits):
        """Firth's penalty, on an orthonormal basis for invariance to column scaling."""
        columns = (
            self.X
            if len(self.initial_params) == self.shape[1]
            else torch.nn.functional.pad(self.X, (0, 1), value=1.0)
        )
        columns = columns * self.sample_weight.sqrt()[:, None]
        basis, singular_values, _ = torch.linalg.svd(
            columns / (columns.norm(dim=0) + 1e-300), False
        )
        basis = basis[:, singular_values > max(1e-9, 30 * self.epsilon)]
        return -((basis * 4 * logits.sigmoid() * (-logits).sigmoid()).T @ basis).logdet() / 2

    def evaluate_smooth_part(self, params):
        """Value and gradient of the objective without the L1 term."""
        leaf = torch.tensor(params, requires_grad=True)
        logits = self.compute_logits(leaf)
        value = self.compute_losses(logits) @ self.sample_weight + (
            self.compute_firth_penalty(logits) if self.is_firth else 0
        )
        if not value.isfinite():
            return 1e300, np.zeros_like(params)
        gradient = torch.autograd.grad(value, leaf)[0].numpy()
        return value.item() + self.ridge @ params**2 / 2, gradient + self.ridge * params

    def compute_objective(self, params):
        return self.evaluate_smooth_part(params)[0] + self.lasso @ abs(params)

    def compute_weighted_columns(self, params):
        error_probability = -np.expm1(
            -self.compute_losses(self.compute_logits(torch.tensor(params))).numpy()
        )
        sqrt_weights = np.sqrt((error_probability + 1e-12) * self.sample_weight.numpy() / 4)
        return self.X.numpy() * sqrt_weights[:, None], np.linalg.norm(sqrt_weights)


def minimize_on_free_set(problem, initial_params):
    """Minimize over the parameters not fixed by the L1 term or a bound, on whitened columns."""
    (n_outputs, n_features), (columns, intercept_norm) = (
        problem.shape,
        problem.compute_weighted_columns(initial_params),
    )
    is_free = (problem.lower < initial_params) & (initial_params < problem.upper)
    is_free &= (initial_params != 0) | (problem.lasso == 0)
    stacked_factor = np.vstack(
        [np.linalg.qr(columns, "r"), np.diag(problem.ridge[:n_features] ** 0.5)]
    )
    norms = np.linalg.norm(stacked_factor, axis=0) + 1e-300
    # Unpenalised columns that are collinear to within the rounding of X count as collinear.
    is_unpenalized = problem.ridge[:n_features] + problem.lasso[:n_features] == 0
    rounding_error = np.hypot(
        1e-11,
        is_unpenalized * 30 * problem.epsilon * problem.mean_magnitudes * intercept_norm / norms,
    )
    blocks = []
    for mask in is_free[: n_outputs * n_features].reshape(n_outputs, n_features):
        if not blocks or not is_free.all():
            _, singular_values, singular_vectors = np.linalg.svd(
                (stacked_factor / norms)[:, mask], full_matrices=False
            )
            is_significant = singular_values > np.linalg.norm(
                singular_vectors * rounding_error[mask], axis=1
            )
            block = np.zeros((n_features, is_significant.sum()))
            block[mask] = (
                singular_vectors[is_significant].T
                / singular_values[is_significant]
                / norms[mask, None]
            )
        blocks.append(block)
    intercept_block = sp.eye_array(len(initial_params) - n_outputs * n_features) / intercept_norm
    basis = sp.block_diag([*map(sp.coo_array, blocks), intercept_block], format="csr")
    l1_gradient = problem.lasso * np.sign(initial_params)

    def evaluate_on_free_set(step):
        params = initial_params + basis @ step
        value, gradient = problem.evaluate_smooth_part(params)
        return value + l1_gradient @ params, basis.T @ (gradient + l1_gradient)

    if not basis.shape[1]:
        return initial_params
    result = minimize(
        evaluate_on_free_set,
        np.zeros(basis.shape[1]),
        jac=True,
        method="L-BFGS-B",
        options=LBFGSB_OPTIONS,
    )
    candidates = initial_params + np.r_[0, 0.3 ** np.arange(8)][:, None] * (basis @ result.x)
    return min(candidates.clip(problem.lower, problem.upper), key=problem.compute_objective)


def minimize_with_bounds(problem, initial_params):
    """Split each parameter into `positive - negative`, which makes the L1 term linear."""
    columns, intercept_norm = problem.compute_weighted_columns(initial_params)
    norms = (
        np.sqrt(problem.broadcast_to_params((columns**2).sum(0), intercept_norm**2) + problem.ridge)
        + 1e-100
    )

    def evaluate_split(parts):
        positive, negative = parts.reshape(2, -1) / norms
        value, gradient = problem.evaluate_smooth_part(positive - negative)
        gradients = (problem.lasso + np.stack([gradient, -gradient])) / norms
        return value + problem.lasso @ (positive + negative), gradients.ravel()

    def split_by_sign(positive, negative):
        return (np.stack([positive, -negative]).clip(0) * norms).ravel()

    bounds = np.c_[
        split_by_sign(problem.lower, problem.upper), split_by_sign(problem.upper, problem.lower)
    ]
    result = minimize(
        evaluate_split,
        split_by_sign(initial_params, initial_params),
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        options=LBFGSB_OPTIONS,
    )
    positive, negative = result.x.reshape(2, -1) / norms
    return min(
        initial_params,
        (positive - negative).clip(problem.lower, problem.upper),
        key=problem.compute_objective,
    )


def estimate_minimum(problem, n_rounds=1):
    params = problem.initial_params.clip(problem.lower, problem.upper)
    is_smooth = not problem.lasso.any() and np.isinf([problem.lower, problem.upper]).all()
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(n_rounds):
            params = minimize_on_free_set(
                problem, params if is_smooth else minimize_with_bounds(problem, params)
            )
    return problem.compute_objective(params)


def estimate_relative_gap(model, X, y, sample_weight=None):
    """(objective - minimum) / objective, with the minimum from `estimate_minimum`."""
    problem = ReferenceProblem(model, X, y, sample_weight)
    return 1 - estimate_minimum(problem) / problem.compute_objective(problem.initial_params)
