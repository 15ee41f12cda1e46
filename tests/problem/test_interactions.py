"""Every fit ends, in bounded memory, whichever options it combines."""

import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_data import simulate
from scipy.sparse import csr_array
from sklearn.datasets import load_digits, make_classification
from sklearn.preprocessing import scale

from skl_torch_logreg import LogisticRegression, TorchLogisticClassifierCV, fit_many
from skl_torch_logreg.solvers.driver import Solver

OPTIONS = {
    "shape": [(24, 40), (60, 8)],
    "class_count": [2, 3],
    "is_sparse": [False, True],
    "dtype": ["f8", "f4"],
    "alpha": [0.1, 10.0],
    "l1_ratio": [0, 0.01, 1],
    "tol": [1e-4, 1e-2],
    "fit_intercept": [True, False],
    "class_weight": [None, {1: 3.0}],
    **{
        name: [False, True] for name in ("feature_groups", "prior_coef", "penalty_factor", "bounds")
    },
}


def cover_pairs(options):
    """Greedily choose cases until each pair of values of two options is in one."""
    rng, cases = np.random.default_rng(0), []
    draws = rng.integers([len(values) for values in options.values()], size=(300, len(options)))
    pairs = [set(combinations(enumerate(draw), 2)) for draw in draws.tolist()]
    missing = set().union(*pairs)
    while missing:
        index = np.argmax([len(missing & own) for own in pairs])
        missing -= pairs[index]
        choices = zip(options.items(), draws[index], strict=True)
        cases.append({name: values[choice] for (name, values), choice in choices})
    return cases


def create_problem(shape, class_count, is_sparse, dtype, **params):
    X, y = simulate(*shape, class_count)
    columns = np.arange(shape[1])
    values = {
        "feature_groups": columns // 4,
        "prior_coef": np.tile(np.sin(columns) / 5, (1 if class_count == 2 else class_count, 1)),
        "penalty_factor": 1.0 + columns // 4 % 2,
        "bounds": (
            np.where(columns < 4, np.sin(columns) / 5 * params["prior_coef"], -np.inf),
            None,
        ),
    }
    params |= {name: value if params[name] else None for name, value in values.items()}
    return (csr_array if is_sparse else np.asarray)(X.astype(dtype)), y, params


def fit_warm(X, y, params):
    model = LogisticRegression(warm_start=True, **params | {"l1_ratio": 0}).fit(X, y)
    return model.set_params(**params).fit(X, y)


def fit_search(X, y, params, cv=2):
    params = dict(params)
    grid = {"alphas": [params.pop("alpha")], "l1_ratios": [params.pop("l1_ratio")]}
    return TorchLogisticClassifierCV(cv=cv, **grid, **params).fit(X, y)


def fit_path(X, y, params):
    stronger = LogisticRegression(**params | {"alpha": 3 * params["alpha"]})
    return fit_many([stronger, LogisticRegression(**params)], X, y)[1]


def fit_resamples(X, y, params):
    weights = np.stack((np.arange(len(y)) % 3, np.ones(len(y))))
    return fit_many(LogisticRegression(**params), X, y, weights)[1]


@pytest.mark.parametrize("case", cover_pairs(OPTIONS))
def test_every_entry_point_gives_the_same_model(case):
    X, y, params = create_problem(**case)
    expected = LogisticRegression(**params | {"tol": 1e-5}).fit(X.astype(float), y)
    for model in (
        LogisticRegression(**params).fit(X, y),
        *(fit(X, y, params) for fit in (fit_warm, fit_search, fit_path, fit_resamples)),
        fit_search(X, y, params, "approximate_loo"),
    ):
        assert model.optimality_gap_ <= max(100 * params["tol"] ** 2, 1e-5)
        assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=30 * params["tol"])
    stream = LogisticRegression(**params).partial_fit(X, y, np.unique(y))
    assert np.isfinite(stream.coef_).all()


@pytest.mark.parametrize(
    ("load", "group_size", "params"),
    [
        (lambda: make_classification(100, 1000, random_state=0), 1, (0.1, 0.1)),
        (lambda: (scale(load_digits().data), load_digits().target == 8), 5, (1.0, 0.001)),
    ],
)
def test_grouped_elastic_net_whose_gap_lies_outside_the_working_set(load, group_size, params):
    X, y = load()
    groups = np.arange(X.shape[1]) // group_size
    model = LogisticRegression(alpha=params[0], l1_ratio=params[1], feature_groups=groups)
    assert model.fit(X, y).optimality_gap_ <= 1e-6


def test_loose_elastic_net_search_on_wide_data():
    search = TorchLogisticClassifierCV(l1_ratios=[0.01], alphas="auto", tol=1e-2, cv=2)
    search.fit(*make_classification(100, 1000, random_state=0))
    assert search.optimality_gaps_.max() <= 1e-2


@pytest.mark.parametrize("l1_ratio", [0.01, 1])
def test_dense_working_set_gets_no_explicit_hessian(l1_ratio):
    X, y = simulate(40, 4000, 3)
    model = LogisticRegression(warm_start=True).fit(X, y)
    tracemalloc.start()  # which traces the arrays of NumPy and of numba
    try:
        model.set_params(l1_ratio=l1_ratio).fit(X, y)
        assert tracemalloc.get_traced_memory()[1] < 8 * 12_000**2 / 4
    finally:
        tracemalloc.stop()
    assert model.optimality_gap_ <= 1e-6


def test_lasso_with_more_unpenalised_columns_than_rows():
    X, y = simulate(20, 40_000)
    model = LogisticRegression(l1_ratio=1, penalty_factor=np.arange(40_000) % 2)
    with pytest.warns(match="Separation"):
        model.fit(X, y)
    assert model.score(X, y) == 1


def test_groups_do_not_affect_a_ridge():
    X, y = simulate(30, 60)
    grouped = LogisticRegression(feature_groups=np.arange(60) // 4).fit(X, y)
    assert_allclose(grouped.coef_, LogisticRegression().fit(X, y).coef_, 1e-9)


def test_fit_many_reports_an_error_of_its_path_solver(monkeypatch):
    def raise_error(*arguments):
        raise ValueError("solver failure")

    monkeypatch.setattr(Solver, "run", raise_error)
    estimators = [LogisticRegression(alpha=alpha, bounds=(0, None)) for alpha in (1, 2)]
    with pytest.raises(ValueError, match="solver failure"):
        fit_many(estimators, *simulate(30, 3))
