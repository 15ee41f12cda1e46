"""`optimality_gap_` bounds the true gap from above, and is within tolerance by default."""

import warnings

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from reference_data import LN9, TWO_BY_TWO_X, TWO_BY_TWO_Y, objective, simulate, simulate_ordinal
from reference_solver import ReferenceProblem, estimate_minimum
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

from skl_torch_logreg import SeparationWarning, TorchLogisticClassifierCV, TorchOrdinalClassifier
from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg.solvers import costs

FAMILIES = {
    "binary": (Classifier(), lambda: simulate(400, 6, decay=0.7)),
    "no intercept": (Classifier(fit_intercept=False), lambda: simulate(400, 6, 3, seed=1)),
    "multinomial": (Classifier(), lambda: simulate(400, 6, 4, decay=0.7)),
    "ordinal": (TorchOrdinalClassifier(), lambda: simulate_ordinal(400, 6, 5)),
    "tall": (Classifier(), lambda: simulate(30_000, 6, decay=0.7)),
}
PENALTIES = {
    "ridge": {"C": 0.3},
    "none": {"C": np.inf},
    "lasso": {"C": 0.1, "l1_ratio": 1},
    "elastic net": {"C": 0.1, "l1_ratio": 0.5},
    "penalty_factor": {"C": 0.1, "l1_ratio": 1, "penalty_factor": np.array([0, 0, 1, 1, 5, 50])},
    "bounds": {"bounds": (-0.1, None)},
    "bounds alone": {"C": np.inf, "bounds": (-0.05, 0.3)},
    "bounded lasso": {"C": 0.1, "l1_ratio": 1, "bounds": (0, None)},
}


def compute_reference_gaps(models, X, y, sample_weight=None):
    """Relative gaps to the minimum that `estimate_minimum` reaches from `models[-1]`."""
    problems = [ReferenceProblem(model, X, y, sample_weight) for model in models]
    values = np.array([problem.compute_objective(problem.initial_params) for problem in problems])
    return 1 - estimate_minimum(problems[-1], n_rounds=2) / values


def assert_bounds_hold(model, X, y, sample_weight, convert=lambda array: array):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        models = [clone(model).set_params(max_iter=n) for n in (0, 1, 2, 3, 5)]
        models = [truncated_model.fit(convert(X), y, sample_weight) for truncated_model in models]
    models.append(clone(model).fit(convert(X), y, sample_weight))
    certified_gaps = np.array([model.optimality_gap_ for model in models])
    assert (compute_reference_gaps(models, X, y, sample_weight) <= certified_gaps + 1e-13).all()
    assert certified_gaps[-1] <= (1e-5 if X.dtype == np.float32 else 1e-6)


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_bound_holds_at_every_iteration(family, penalty):
    model, make_data = FAMILIES[family]
    X, y = make_data()
    sample_weight = np.random.default_rng(0).lognormal(1, 1, len(y))
    model = clone(model).set_params(**PENALTIES[penalty])
    assert_bounds_hold(model, X * [1, 1, 30, 0.1, 1, 1] + 2, y, sample_weight)


@pytest.mark.parametrize("penalty", ["ridge", "none", "lasso"])
@pytest.mark.parametrize("input_format", ["sparse", "float32", "memmap", "dask"])
def test_bound_holds_for_every_input_format(input_format, penalty, tmp_path):
    X, y = simulate(3000, 6, 3)
    X = (X * (X > 0)).astype(np.float32 if input_format == "float32" else float)
    np.save(tmp_path / "X.npy", X)
    converters = {
        "sparse": sp.csr_array,
        "float32": np.asarray,
        "memmap": lambda _: np.load(tmp_path / "X.npy", mmap_mode="r"),
        "dask": lambda X: da.from_array(X, chunks=(1100, -1)),
    }
    assert_bounds_hold(Classifier(**PENALTIES[penalty]), X, y, None, converters[input_format])


def test_bound_against_a_closed_form():
    minimum = -2 * (np.log(0.25) + 3 * np.log(0.75))
    with pytest.warns(ConvergenceWarning):
        truncated_model = Classifier(C=np.inf, max_iter=1).fit(TWO_BY_TWO_X, TWO_BY_TWO_Y)
    assert (
        0
        < 1 - minimum / objective(truncated_model, TWO_BY_TWO_X, TWO_BY_TWO_Y, np.inf)
        <= truncated_model.optimality_gap_
    )
    model = Classifier(C=np.inf).fit(TWO_BY_TWO_X, TWO_BY_TWO_Y)
    assert model.coef_[0, 0] == pytest.approx(LN9)
    assert model.optimality_gap_ < 1e-12


@pytest.mark.parametrize(
    ("tol", "gap_tolerance"), [(1e-2, 1e-2), (1e-3, 1e-4), (1e-4, 1e-6), (1e-5, 1e-8)]
)
def test_tol_sets_the_bound(tol, gap_tolerance):
    X, y = simulate(3000, 2000, density=0.01)
    assert (
        gap_tolerance / 1e4 < Classifier(tol=tol).fit(X, y).optimality_gap_ <= 1.01 * gap_tolerance
    )


@pytest.mark.parametrize("max_iter", [1, 100])
def test_bound_holds_at_every_path_point(max_iter):
    X, y = simulate(200, 8, 3, decay=1.0)
    search = TorchLogisticClassifierCV(Cs=[0.1, 10], l1_ratios=[0, 1], cv=KFold(2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if max_iter == 1 else "error")
        search.set_params(max_iter=max_iter).fit(X, y)
    for (fold, i, j), certified_gap in np.ndenumerate(search.optimality_gaps_):
        train = list(KFold(2).split(X))[fold][0]
        path_model = Classifier(C=search.Cs_[j], l1_ratio=search.l1_ratios_[i])
        converged_model = clone(path_model).fit(X[train], y[train])
        params = search.coefs_paths_[fold, i, j]
        path_model.coef_, path_model.intercept_ = params[:, :-1], params[:, -1]
        assert (
            compute_reference_gaps([path_model, converged_model], X[train], y[train])[0]
            <= certified_gap + 1e-13
        )
        assert max_iter == 1 or certified_gap <= 1e-6


def test_bound_holds_for_the_average_of_folds():
    X, y = simulate(200, 5)
    search = TorchLogisticClassifierCV(Cs=[1.0], refit=False).fit(X, y)
    gap = 1 - objective(Classifier().fit(X, y), X, y) / objective(search, X, y)
    assert 1e-6 < gap <= search.optimality_gap_


def test_gap_is_nan_without_a_certificate():
    X, y = simulate(100, 3)
    assert np.isnan(Classifier(solver="adam", max_iter=2).fit(X, y).optimality_gap_)
    assert np.isnan(Classifier().fit(X, y).partial_fit(X, y).optimality_gap_)
    assert np.isnan(Classifier(C=np.inf, firth=True).fit(X, y).optimality_gap_)
    with pytest.warns(SeparationWarning):
        assert np.isnan(Classifier(C=np.inf).fit(X, X[:, 0] > 0).optimality_gap_)


def test_unpenalised_block_too_large_to_factorise_is_stationary(monkeypatch, torch_solver):
    X, y = simulate(3000, 40, decay=0.7)
    expected = Classifier(C=np.inf).fit(X, y)
    monkeypatch.setattr(costs, "MAX_EXPLICIT_PARAMS", 20)
    model = Classifier(C=np.inf).fit(X, y)
    assert np.isnan(model.optimality_gap_)
    assert compute_reference_gaps([model, expected], X, y)[0] < 1e-8
