"""The classifier under scikit-learn's name."""

from sklearn import linear_model

from ..public_path import use_public_path
from .classifier import TorchLogisticClassifier


@use_public_path
class LogisticRegression(TorchLogisticClassifier, linear_model.LogisticRegression):
    """A replacement for scikit-learn's `LogisticRegression` that reaches the optimum by default.

    It is `TorchLogisticClassifier` under scikit-learn's name, and a subclass of scikit-learn's
    class. Pipelines name a step after its class, and tools such as eli5 test for that class.

    It minimises `sum(weight * loss) + alpha * (r * |coef|_1 + (1 - r) / 2 * |coef|^2)`, where `r`
    is `l1_ratio`.

    Parameters
    ----------
    penalty : {"l1", "l2", "elasticnet"} or None, optional
        If given, "l1" and "l2" override `l1_ratio`, and None overrides `alpha` and `C`.
    alpha : float, default=1.0
        The strength of the penalty. Zero is no penalty.
    C : float, optional
        The inverse of `alpha`. Set either `alpha` or `C`.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty, from 0 (a ridge) to 1 (a lasso).
    dual : bool, default=False
        Accepted and ignored. It does not change the model.
    tol : float, default=1e-4
        The default gives a relative optimality gap of at most 1e-6 (1e-5 in float32). The gap
        scales with `tol**2`, down to rounding error.
    fit_intercept : bool, default=True
        Whether to add an intercept, which by default is not penalised.
    intercept_scaling : float, default=1
        With `solver="liblinear"`, `intercept_ / intercept_scaling` is penalised.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights by class. "balanced" gives every class the same total.
    random_state : int, RandomState or None, default=None
        Seeds the mini-batches and the validation split. The exact solvers are deterministic.
    solver : str, default="auto"
        With "auto" or any of scikit-learn's names, the problem's shape selects an exact method.
        "sgd" and "adam" train by mini-batches.
    max_iter : int, default=100
        The iteration limit of an exact solver, or the number of epochs.
    verbose : int, default=0
        A positive value shows a progress bar.
    warm_start : bool, default=False
        Whether to start from the previous fit, if it had the same classes and columns.
    n_jobs : int, default=None
        Accepted and ignored. `torch.set_num_threads` sets the number of threads.
    device : str or torch.device, default="auto"
        One of "auto", "cpu", "cuda" and "cuda:N". "auto" uses a GPU if that is likely to be faster,
        and continues on the CPU if it fails.
    penalty_factor : array-like of shape (n_features,) or dict by column name, default=None
        Scales each feature's penalty. Zero leaves a feature unpenalised.
    bounds : (lower, upper) or dict of such pairs by column name, default=None
        Limits on the coefficients. Each side is None, a number, one value for each feature, or a
        dict by column name.
    feature_groups : array-like of shape (n_features,), dict, callable or "terms", default=None
        Each column's group label. A dict or a function maps a column's name to it, and "terms"
        groups by the terms of a `Formula`. A group's L1 term is
        `sqrt(n_columns) * norm(coef[:, group])`, so its columns enter the model together.
    prior_coef : array-like of the shape of `coef_`, dict or callable, default=None
        The penalty applies to `coef_ - prior_coef`, and so shrinks towards these values. A dict or
        a function maps a column's name to its value.
    prior_intercept : array-like of the shape of `intercept_`, default=None
        With `prior_coef`, the penalty also applies to `intercept_ - prior_intercept`.
    prior_classes : array-like of shape (n_classes,), default=None
        The sorted labels that become `classes_`, even if y lacks some. `update_model` sets all
        three priors.
    firth : bool, default=False
        Whether to apply Firth's bias reduction, which needs two classes and `alpha=0`.
    lr : float or "auto", default="auto"
        The learning rate of "sgd" and "adam", on standardised features.
    batch_size : int or "auto", default="auto"
        The number of rows in a mini-batch of "sgd" and "adam". -1 is all the rows.
    callbacks : list of skorch callbacks, default=None
        Called before and after each epoch. Their changes to the module take effect.
    validation_fraction : float, default=None
        The fraction of rows held out for `valid_loss` and `valid_acc` in `history_`.
    target_type : {"labels", "multilabel", "proportions"}, default="labels"
        The type of y. "multilabel" is a matrix of 0 and 1, and fits a binary model for each column.
        "proportions" is a vector of values from 0 to 1, or a matrix whose rows sum to one.
    multi_class : {"auto", "multinomial", "ovr"}, default="auto"
        With "ovr", each of three or more classes is fitted against the rest. "multinomial" differs
        from "auto" only for two classes, where it halves the ridge, as it did in scikit-learn.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. The columns of `predict_proba` follow this order.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients, in the units of X. For two classes, those of the log-odds of
        `classes_[1]`.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts, which are zero if `fit_intercept` is False.
    n_iter_ : ndarray of shape (1,)
        The number of iterations. With a binary model for each label or class, it has an entry for
        each.
    optimality_gap_ : float
        A certified upper bound on `(objective - minimum) / objective` for these coefficients. It is
        NaN after mini-batches, for Firth's model, for separated data, and if over 6,000 parameters
        have no penalty.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of the columns, if X had them.
    solver_ : str
        The method that finished the fit, by the nearest of scikit-learn's solver names.
    device_ : str
        The device on which the fit ran.
    history_ : skorch.history.History
        One row for each iteration or epoch.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skl_torch_logreg import LogisticRegression
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LogisticRegression(C=1.0).fit(X, y)
    >>> model.predict_proba(X[:1]).round(2)
    array([[0.98, 0.02, 0.  ]])
    """
