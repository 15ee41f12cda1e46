"""The elementwise formulas of the losses, the penalty and the duality gap.

The objective is

    sum(sample_weight * loss(logits)) + sum(ridge / 2 * params**2 + lasso * abs(params))

subject to `lower <= params <= upper`. A group lasso has the norms of groups of parameters in place
of `abs(params)`. With a prior, `params` is the difference from it, and its logits are offsets.

Each function takes an array namespace `xp`, which is `torch` for tensors and `kernels.scalar_math`
for the scalars of a compiled loop.

Duality gap. Give each row any probabilities q, and let c = X.T @ (sample_weight * (q - y)). With p
the model's own probabilities and g the penalty, weak duality gives

    objective - minimum <= sum(sample_weight * KL(q, p)) + g(params) + g*(-c) + params . c

The first term is the divergence, and the rest is the penalty's Fenchel gap, which is infinite
unless c is zero on every unpenalised parameter. So q is p after a linearised Newton step in those
parameters, and optionally others. The bound holds for any step, because c is computed from q.
"""

from typing import Any

type Values = Any  # a tensor, or a float in a kernel

# If no logit changes by more than MAX_LOGIT_CHANGE, then q >= p / 2, and the divergence is at most
# DIVERGENCE_FACTOR times the squared Hessian norm of the step.
MAX_LOGIT_CHANGE = 0.25
DIVERGENCE_FACTOR = 0.8
SUMMATION_ERROR = 1e-14  # of a float64 sum, relative to the sum of its terms' absolute values
VALUE_ERROR = 1e-13  # the relative rounding error of the objective in float64
MIN_EXPONENT = -320.0  # keeps the product of two probabilities out of the slow subnormal range


def compute_binary_loss(xp: Any, error_logit: Values) -> tuple[Values, Values]:
    """The loss, and the probability of the wrong class, from the log-odds of that class."""
    return xp.softplus(error_logit), xp.sigmoid(error_logit)


def update_damping(damping: float, achieved_fraction: float, relative_decrease: float) -> float:
    """The next curvature floor of a proximal Newton step, relative to a row's mean loss.

    Saturated rows have almost no curvature, so a step that would misclassify them is far too long.
    The last step achieved this fraction of its model's decrease, which is relative to the value.
    """
    damping = max(2 * damping, relative_decrease) if achieved_fraction < 0.7 else damping / 3
    damping = min(damping, 30 * relative_decrease, 1.0)
    return damping if damping > 1e-7 else 0.0


def scale_curvature_floor(floor: float, logit: Values) -> Values:
    """Like a logarithmic barrier, the floor limits the relative change in a large logit."""
    return floor / (1.0 + logit * logit)


def compute_binary_curvature(xp: Any, logit: Values) -> Values:
    """p * (1 - p), computed from min(p, 1 - p) for accuracy in both tails."""
    min_probability = xp.sigmoid(xp.copysign(logit, -1.0))
    return min_probability - min_probability * min_probability


def compute_softmax_loss(xp: Any, label_logit: Values, other_odds: Values) -> tuple[Values, Values]:
    """The loss and the softmax denominator, for logits whose maximum has been subtracted.

    `other_odds` sums exp(logit) over the wrong classes, which avoids cancellation in a small loss.
    """
    denominator_minus_one = (xp.exp(label_logit) - 1.0) + other_odds
    return xp.log1p(denominator_minus_one) - label_logit, denominator_minus_one + 1.0


def soft_threshold(xp: Any, value: Values, threshold: Values) -> Values:
    return value - xp.clip(value, -threshold, threshold)


def compute_fenchel_gap(
    xp: Any, param: Values, gradient: Values, ridge: Values, lasso: Values, bounds: Any
) -> Values:
    """The maximum decrease of the objective in one parameter, with the loss linearised.

    `gradient` includes the ridge term. The result is infinite or NaN if the decrease is unbounded.
    """
    thresholded = soft_threshold(xp, ridge * param - gradient, lasso)
    minimizer = xp.where(thresholded == 0.0, 0.0, thresholded / ridge)
    if bounds is not None:
        minimizer = xp.clip(minimizer, bounds[0], bounds[1])
    step = minimizer - param
    return -(gradient + 0.5 * ridge * step) * step - lasso * (abs(minimizer) - abs(param))


def compute_group_gap(
    xp: Any, norm: Values, correlation_norm: Values, product: Values, ridge: Values, lasso: Values
) -> Values:
    """`compute_fenchel_gap` for a group's parameters x, whose lasso term is `lasso * norm(x)`.

    The arguments are norm(x), norm(c) and x . c. The gap is that of one parameter if c points
    against x, plus a term for the angle between them.
    """
    gap = compute_fenchel_gap(xp, norm, ridge * norm - correlation_norm, ridge, lasso, None)
    return gap + (norm * correlation_norm + product)


def compute_dual_shrinkage(xp: Any, max_correlation_ratio: Values) -> Values:
    """The fraction by which q must move towards y until no correlation exceeds its lasso weight.

    KL is convex, so the divergence then grows by at most this fraction of the loss.
    """
    return 1.0 - 1.0 / xp.clip(max_correlation_ratio * (1.0 + SUMMATION_ERROR), 1.0, xp.inf)


def bound_shrunk_divergence(
    xp: Any, divergence: Values, shrinkage: Values, loss: Values, pearson: Values
) -> Values:
    """The divergence after q has moved towards y by the fraction `shrinkage`.

    KL is at most the chi-squared distance, whose root is a norm. `pearson` is that distance from p
    to y. This bound is of second order in `shrinkage`, but a badly misclassified row inflates it.
    """
    root = (divergence / DIVERGENCE_FACTOR) ** 0.5 + shrinkage * pearson**0.5
    convex_bound = divergence + shrinkage * loss
    return xp.where(root * root < convex_bound, root * root, convex_bound)
