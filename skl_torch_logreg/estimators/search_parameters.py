"""The documentation and validation of the cross-validated estimators' parameters."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..problem.spec import is_unset

APPROXIMATE_LOO = "approximate_loo"
SHARED_PARAMETERS_DOC = """\
    alphas : int, list of floats or "auto", default=10
        The values of `alpha` to try, or how many to space in log scale from 1e4 to 1e-4. "auto"
        takes a fine grid from the data. For a lasso it starts where the first coefficient enters.
        It continues for as long as its weakest penalty scores best.
    Cs : int, list of floats or "auto", optional
        The same grid, given as `1 / alpha`. Set either `alphas` or `Cs`.
    cv : int, splitter, iterable of splits or "approximate_loo", default=None
        The default is five stratified folds, or fewer if no class has five rows. Multilabel
        targets share one set of folds, which are not stratified. "approximate_loo" fits one path,
        and scores an estimate of each row's leave-one-out prediction as a single fold.
    refit : bool or "1se", default=True
        True keeps the fit to all the rows at the best mean score, and "1se" the one at the largest
        `alpha` within one standard error of that score. False averages each fold's best model.
    fit_intercept : bool, default=True
        Whether to add an intercept, which is not penalised.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights by class, in the fits and in the test scores. "balanced" is
        computed once, from all the rows.
    solver : str
        Every name chooses an exact method from the problem's shape.
    intercept_scaling : float, default=1
        With `solver="liblinear"`, `intercept_ / intercept_scaling` is penalised.
    tol : float, default=1e-4
        The default gives each fit a relative optimality gap of at most 1e-6.
    max_iter : int, default=100
        The iteration limit of each fit.
    n_jobs : int, default=None
        The number of threads for folds that are fitted one by one. It does not change the result.
    verbose : int, default=0
        1 shows a progress bar.
    dual, random_state
        Accepted and ignored. Neither changes the model.
    device : str or torch.device, default="auto"
        "auto", "cpu", "cuda" or "cuda:N".
    penalty_factor : array-like of shape (n_features,) or dict by column name, default=None
        Scales each feature's penalty. Zero leaves a feature unpenalised.
    bounds : (lower, upper) or dict of such pairs by column name, default=None
        Limits on the coefficients. Each side is None, a number, or one value for each feature.
    feature_groups : array-like, dict or function of a column's name, or "terms", default=None
        Each column's group label. A group's L1 term is `sqrt(n_columns) * norm(coef[:, group])`,
        so its columns enter the model together. "terms" groups by the terms of a `Formula`.
    prior_coef : array-like of the shape of `coef_`, or dict or function of a name, default=None
        The penalty applies to `coef_ - prior_coef`, and so shrinks towards these values.
    target_type : {"labels", "multilabel", "proportions"}, default="labels"
        "multilabel" is a matrix of 0 and 1, and selects a penalty for each column.
        "proportions" is a vector of values from 0 to 1, or a matrix whose rows sum to one.
"""


def resolve_grid(alphas: Any, Cs: Any) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """`alphas_` and `Cs_`, or None for "auto". The user's own list keeps its exact values."""
    uses_alphas = is_unset(Cs)
    if not (uses_alphas or (isinstance(alphas, Integral) and alphas == 10)):
        raise ValueError(
            "You must set either 'alphas' or 'Cs', but not both. "
            f"Got alphas={alphas!r} and Cs={Cs!r}."
        )
    requested = alphas if uses_alphas else Cs
    if isinstance(requested, str):
        return None
    if isinstance(requested, Integral):
        return np.logspace(4, -4, requested), np.logspace(-4, 4, requested)
    if uses_alphas:
        alphas = validate_number_list(
            "alphas", requested, lambda a: 0 <= a < np.inf, "from 0, and finite"
        )
        with np.errstate(divide="ignore"):
            return alphas, 1 / alphas
    Cs = validate_number_list("Cs", requested, lambda C: C > 0, "above 0")
    return 1 / Cs, Cs


def validate_leave_one_out(cv: str, refit: Any, target_type: str) -> None:
    if cv != APPROXIMATE_LOO:  # any string is an iterable, and so passes the parameter constraint
        raise ValueError(f"The only string that cv accepts is {APPROXIMATE_LOO!r}. Got {cv!r}.")
    if refit == "1se":
        raise ValueError(
            f"refit='1se' needs the standard error over several folds, but cv={cv!r} has one. "
            "Use refit=True, or cv=5."
        )
    if target_type == "multilabel":
        raise ValueError(
            f"cv={cv!r} does not support target_type='multilabel'. Use cv=5, or wrap a binary "
            "search in MultiOutputClassifier."
        )


def validate_number_list(
    name: str, requested: Any, is_valid: Callable[[Any], bool], range_description: str
) -> NDArray[Any]:
    values = np.array(requested)
    is_list = values.ndim == 1 and len(values)
    if not (is_list and all(isinstance(value, Real) and is_valid(value) for value in values)):
        raise ValueError(f"{name} must be a list of numbers {range_description}. Got {values}.")
    return values.astype(float)
