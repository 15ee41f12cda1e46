"""An independent objective for `feature_groups` and `prior_coef`, and a solver for it.

The solver smooths each norm, and takes damped Newton steps with derivatives from autograd. It
shares no code with the package.
"""

import numpy as np
import scipy.sparse as sp
import torch
from random_problems import make_random_features
from reference_solver import ReferenceProblem
from scipy.optimize import minimize

from skl_torch_logreg import TorchLogisticClassifier, TorchOrdinalClassifier


class GroupProblem:
    """The parameters are those of `ReferenceProblem`."""

    def __init__(self, model, X, y, sample_weight=None):
        self.base = base = ReferenceProblem(model, X, y, sample_weight)
        self.params, self.ridge = base.initial_params, base.ridge
        prior = 0.0 if model.prior_coef is None else np.asarray(model.prior_coef)
        self.prior = base.broadcast_to_params(prior, 0.0)
        self.lasso = base.lasso.copy()
        self.groups = np.arange(len(self.params))
        if model.feature_groups is not None:
            _, groups, sizes = np.unique(model.feature_groups, False, True, True)
            self.groups = base.broadcast_to_params(groups, len(sizes)).astype(int)
            self.lasso *= base.broadcast_to_params(np.sqrt(sizes)[groups], 0.0)
        base.ridge = 0 * base.ridge

    def compute_terms(self, params, smoothing=0.0):
        squares = np.bincount(self.groups, (self.lasso * (params - self.prior)) ** 2)
        return np.sqrt(squares + smoothing**2)

    def evaluate(self, params, smoothing=0.0):
        """The value and gradient, with each norm smoothed by at most `smoothing`."""
        value, gradient = self.base.evaluate_smooth_part(params)
        difference, terms = params - self.prior, self.compute_terms(params, smoothing)
        curvatures = self.ridge + self.lasso**2 / np.maximum(terms, 1e-300)[self.groups]
        value += self.ridge @ difference**2 / 2 + terms.sum()
        return value, gradient + np.where(difference == 0, 0.0, curvatures) * difference

    def compute_loss_hessian(self, params):
        def compute_loss(values):
            return (
                self.base.compute_losses(self.base.compute_logits(values)) @ self.base.sample_weight
            )

        return torch.func.jacrev(torch.func.grad(compute_loss))(torch.tensor(params)).numpy()

    def compute_minimum(self):
        """The least objective on a path of decreasing smoothing, by Newton's method."""
        params, best = self.params, self.evaluate(self.params)[0]
        for smoothing in best * np.logspace(-3, -12, 7):
            params = self._minimize_smoothed(params, smoothing)
            best = min(best, self.evaluate(params)[0])
        return best

    def _minimize_smoothed(self, params, smoothing):
        if np.isfinite([self.base.lower, self.base.upper]).any():
            bounds = np.column_stack((self.base.lower, self.base.upper))
            options = {"ftol": 1e-15, "gtol": 0, "maxiter": 200}
            return minimize(
                self.evaluate, params, smoothing, jac=True, bounds=bounds, options=options
            ).x
        is_same_group = self.groups[:, None] == self.groups
        for _ in range(8):
            value, gradient = self.evaluate(params, smoothing)
            terms = self.compute_terms(params, smoothing)[self.groups]
            slopes = self.lasso**2 * (params - self.prior) / terms
            hessian = self.compute_loss_hessian(params) + np.diag(
                self.ridge + self.lasso**2 / terms
            )
            hessian -= np.outer(slopes, slopes / terms) * is_same_group
            scales = (np.diag(hessian).clip(0) + 1e-200) ** -0.5
            scaled = hessian * scales * scales[:, None] + 1e-12 * np.eye(len(scales))
            step = -scales * np.linalg.solve(scaled, scales * gradient)
            if not -step @ gradient > 1e-14 * value:
                break
            for step_size in 0.3 ** np.arange(20):
                if self.evaluate(params + step_size * step, smoothing)[0] < value:
                    params = params + step_size * step
                    break
        return params


def compute_relative_gap(model, X, y, sample_weight=None):
    """A lower bound on the model's true relative gap."""
    problem = GroupProblem(model, X.toarray() if sp.issparse(X) else X, y, sample_weight)
    return 1 - problem.compute_minimum() / problem.evaluate(problem.params)[0]


def create_random_problem(seed, has_groups, has_prior):
    """An estimator, X, y and weights. Columns may be collinear, shifted and in unequal units."""
    rng = np.random.default_rng(seed)
    row_count, class_count = int(10 ** rng.uniform(1.4, 3)), rng.choice([2, 2, 2, 3, 5])
    is_ordinal = class_count > 2 and rng.random() < 0.25
    output_count = 1 if class_count == 2 or is_ordinal else class_count
    feature_count = rng.integers(3, 60 // output_count)
    X, signal, kind = make_random_features(rng, row_count, feature_count)
    logits = signal[:, :class_count] * 10 ** rng.uniform(-0.7, 0.6)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    y[:class_count] = range(class_count)
    dtype = rng.choice([np.float64, np.float64, np.float32])
    X += (rng.random(feature_count) < 0.2) * X.std(0) * 10 ** rng.uniform(0, 2, feature_count)
    X *= 10 ** (rng.uniform(-2, 3, feature_count) * rng.choice(2))
    params = {"alpha": 10 ** rng.uniform(-2, 1.5), "l1_ratio": rng.choice([0, 0.5, 1])}
    groups = np.arange(feature_count)
    if has_groups:
        groups = rng.integers(0, max(2, feature_count // rng.choice([1, 3, 8])), feature_count)
        params |= {"feature_groups": groups, "l1_ratio": rng.choice([0.5, 1, 1])}
    if has_prior:
        prior = rng.normal(size=(output_count, feature_count)) / (X.std(0) + 1e-3)
        params["prior_coef"] = (prior * 10 ** rng.uniform(-1.5, 0.5)).astype(dtype)
    if rng.random() < 0.3:
        params["penalty_factor"] = rng.uniform(0.3, 3, feature_count)[groups]
    if not (has_groups and has_prior) and rng.random() < 0.2:
        params["bounds"] = np.where(rng.random(feature_count) < 0.5, 0, -np.inf), None
    if not is_ordinal:
        params["fit_intercept"] = rng.random() < 0.85
    weights = rng.lognormal(0, 1, row_count) if rng.random() < 0.3 else None
    X = sp.csr_array(X, dtype=dtype) if kind in ("indicators", "counts") else X.astype(dtype)
    return (
        (TorchOrdinalClassifier if is_ordinal else TorchLogisticClassifier)(**params),
        X,
        y,
        weights,
    )
