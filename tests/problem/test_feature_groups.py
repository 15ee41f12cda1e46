"""The group lasso, against its optimality conditions and an independent solver."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from group_reference import GroupProblem, compute_relative_gap, create_random_problem
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import Freezer

from skl_torch_logreg import (
    Formula,
    LogisticRegressionCV,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    compute_influence,
    fit_many,
    summarize,
    validate_bootstrap,
)
from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg.objective.group_penalty import GroupPenalty

GROUPS = np.array([3, 0, 0, 1, 3, 1, 2, 4, 4, 4, 4, 0])  # neither sorted nor contiguous


def compute_kkt_violation(X, y, groups, alpha, l1_ratio, coef, intercept):
    """The largest subgradient of least norm, relative to its group's weight."""
    logits = X @ coef.T + intercept
    probabilities = expit(logits) if len(coef) == 1 else softmax(logits, 1)
    residuals = probabilities - np.eye(y.max() + 1)[y][:, -len(coef) :]
    gradient = (X.T @ residuals).T + alpha * (1 - l1_ratio) * coef
    weights = alpha * l1_ratio * np.sqrt(np.bincount(groups))
    norms = np.sqrt(np.bincount(groups, (coef**2).sum(0)))
    gradient += (weights / np.where(norms > 0, norms, np.inf))[groups] * coef
    ratios = np.sqrt(np.bincount(groups, (gradient**2).sum(0))) / weights
    return max((ratios - (norms == 0)).max(), abs(residuals.sum(0)).max() / weights.min())


def count_nonzero_fractions(coef, groups):
    return np.bincount(groups, (coef != 0).mean(0)) / np.bincount(groups)


PROBLEMS = {
    "binary": lambda: (*simulate(200, 12), GROUPS, 9.0),
    "multinomial": lambda: (*simulate(300, 12, 4, decay=1.0), GROUPS, 50.0),
    "wide": lambda: (*simulate(60, 1500), np.arange(1500) % 300, 1.5),
    "many classes": lambda: (*simulate(500, 200, 8), np.arange(200), 12.0),
    "sparse": lambda: (*simulate(1500, 3000, density=0.01), np.arange(3000) // 7, 0.8),
    "sparse multinomial": lambda: (
        *simulate(900, 1200, 3, density=0.02),
        np.arange(1200) // 3,
        1.5,
    ),
}


@pytest.mark.parametrize("l1_ratio", [0.6, 1])
@pytest.mark.parametrize("name", PROBLEMS)
def test_optimality_conditions(name, l1_ratio, executor, get_results):
    X, y, groups, alpha = PROBLEMS[name]()
    alpha /= l1_ratio
    model = Classifier(alpha=alpha, l1_ratio=l1_ratio, feature_groups=groups, tol=1e-6).fit(X, y)
    assert {method.executor for method in get_results()[-1].methods} == {executor}
    assert model.optimality_gap_ <= 1e-10
    assert (
        compute_kkt_violation(X, y, groups, alpha, l1_ratio, model.coef_, model.intercept_) < 1e-4
    )
    assert set(count_nonzero_fractions(model.coef_, groups)) == {0, 1}


@pytest.mark.filterwarnings("ignore::skl_torch_logreg.SeparationWarning")
@pytest.mark.parametrize("seed", range(12))
def test_certificate_bounds_the_gap_on_random_problems(seed, executor):
    model, *data = create_random_problem(seed, has_groups=True, has_prior=seed % 3 == 0)
    max_gap = 1e-5 if data[0].dtype == np.float32 else 1e-6
    assert model.fit(*data).optimality_gap_ <= max_gap
    assert compute_relative_gap(model, *data) <= model.optimality_gap_ + 1e-12


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("l1_ratio", [0.5, 1])
@pytest.mark.parametrize("max_iter", [1, 2, 3])
def test_certificate_bounds_the_gap_of_an_unfinished_fit(max_iter, l1_ratio):
    X, y = simulate(150, 12, 3, decay=1.0)
    params = {"l1_ratio": l1_ratio, "feature_groups": GROUPS, "max_iter": max_iter}
    model = Classifier(**params, bounds=(np.where(GROUPS == 4, 0, -np.inf), None)).fit(X, y)
    assert 1e-9 < compute_relative_gap(model, X, y) <= model.optimality_gap_


def test_groups_of_one_column_give_the_binary_lasso(executor):
    X, y = simulate(200, 12)
    params = {"alpha": 5, "l1_ratio": 0.8, "tol": 1e-7}
    expected = Classifier(**params).fit(X, y).coef_
    assert_allclose(
        Classifier(**params, feature_groups=range(12)).fit(X, y).coef_, expected, 0, 1e-6
    )


def test_duplicated_columns_each_get_half_of_the_coefficient():
    """Two copies in one group have the penalty of the single column, so the model is the same."""
    X, y = simulate(200, 4)
    expected = Classifier(alpha=3, l1_ratio=1, tol=1e-7).fit(X, y).coef_
    model = Classifier(alpha=3, l1_ratio=1, tol=1e-7, feature_groups=list("abcdabcd"))
    assert_allclose(model.fit(np.tile(X, 2), y).coef_, np.tile(expected / 2, 2), atol=1e-6)


def test_empty_columns_count_in_their_group_size(torch_solver):
    X, y = simulate(100, 6)
    padded = sp.hstack([sp.csr_array(X), sp.csr_array((100, 18 * 6))], format="csr")
    model = Classifier(alpha=1, l1_ratio=1, tol=1e-7, feature_groups=np.arange(19 * 6) % 6)
    expected = Classifier(alpha=19**0.5, l1_ratio=1, tol=1e-7).fit(X, y).coef_
    assert_allclose(model.fit(padded, y).coef_, np.pad(expected, ((0, 0), (0, 18 * 6))), atol=1e-6)


def test_two_class_softmax_has_the_norm_over_both_classes():
    X, y = simulate(200, 12)
    params = {"l1_ratio": 1, "feature_groups": GROUPS, "tol": 1e-7}
    model = Classifier(alpha=9, multi_class="multinomial", **params).fit(X, y)
    assert_allclose(model.coef_, Classifier(alpha=9 / 2**0.5, **params).fit(X, y).coef_, atol=1e-6)


def test_ordinal_model():
    X, y = simulate(300, 12, 4)
    model = TorchOrdinalClassifier(alpha=20, l1_ratio=1, feature_groups=GROUPS).fit(X, y)
    assert compute_relative_gap(model, X, y) <= model.optimality_gap_ <= 1e-6
    assert set(count_nonzero_fractions(model.coef_[None], GROUPS)) == {0, 1}


def test_sign_constraints_and_an_offset():
    X, y = simulate(300, 12)
    factors = np.where(GROUPS == 2, 0.0, 1 + GROUPS)
    bounds = np.where(GROUPS == 2, 0.5, 0.0), np.where(GROUPS == 2, 0.5, np.inf)
    model = Classifier(l1_ratio=1, feature_groups=GROUPS, penalty_factor=factors, bounds=bounds)
    coef = model.fit(X, y).coef_
    assert coef[0, 6] == 0.5
    assert coef.min() == 0
    assert compute_relative_gap(model, X, y) <= model.optimality_gap_ <= 1e-6


def test_bounds_at_a_prior_that_float32_rounds():
    X, y = simulate(300, 12)
    prior = np.linspace(-0.7, 0.4, 12)
    params = {"feature_groups": GROUPS, "prior_coef": prior, "bounds": (prior, None)}
    expected = Classifier(alpha=12, l1_ratio=1, **params).fit(X, y).coef_
    model = Classifier(alpha=12, l1_ratio=1, **params).fit(X.astype(np.float32), y)
    assert_allclose(model.coef_, expected, atol=1e-3)
    assert_array_equal(model.coef_ == prior.astype(np.float32), expected == prior)


@pytest.mark.parametrize(
    ("search_type", "class_count"), [(TorchLogisticClassifierCV, 2), (LogisticRegressionCV, 3)]
)
def test_search_fits_every_point_of_the_path(search_type, class_count, executor):
    X, y = simulate(150, 12, class_count)
    search = search_type(alphas="auto", l1_ratios=[1], feature_groups=GROUPS, cv=2).fit(X, y)
    assert not search.coef_path_[0, 0].any()
    assert search.coef_path_[0, 1].any()
    single = Classifier(alpha=search.alphas_[0] * 0.9999, l1_ratio=1, feature_groups=GROUPS)
    assert single.set_params(tol=1e-7).fit(X, y).coef_.any()
    assert search.optimality_gaps_.max() <= 1e-6
    path = zip(search.alphas_, search.coef_path_[0], search.intercept_path_[0], strict=True)
    for alpha, coef, intercept in path:
        assert compute_kkt_violation(X, y, GROUPS, alpha, 1, coef, intercept) < 0.02
        assert set(count_nonzero_fractions(coef, GROUPS)) <= {0, 1}


def test_fit_many_equals_single_fits():
    X, y = simulate(120, 12, 3)
    estimators = [Classifier(alpha=a, l1_ratio=1, feature_groups=GROUPS) for a in (1, 9, 4)]
    estimators.append(Classifier(alpha=4, l1_ratio=1, feature_groups=GROUPS[::-1]))
    for estimator, model in zip(estimators, fit_many(estimators, X, y), strict=True):
        assert_allclose(model.coef_, estimator.fit(X, y).coef_, atol=2e-3)


def test_each_label_selects_its_own_groups():
    X, y = simulate(200, 12, 3)
    Y, params = np.eye(3, dtype=int)[y], {"alpha": 8, "l1_ratio": 1, "feature_groups": GROUPS}
    model = Classifier(**params, target_type="multilabel").fit(X, Y)
    expected = [Classifier(**params).fit(X, column).coef_[0] for column in Y.T]
    assert_allclose(model.coef_, expected, atol=2e-3)


@pytest.mark.parametrize("to_input", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_minibatches_approach_the_optimum_on_unscaled_columns(solver, to_input):
    X, y = simulate(600, 12, 3)
    X = X * np.logspace(-0.7, 0.7, 12)
    params = {"alpha": 50, "l1_ratio": 1, "feature_groups": GROUPS, "random_state": 0}
    model = Classifier(**params, solver=solver, max_iter=40).fit(to_input(X), y)
    assert compute_relative_gap(model, X, y) < 2e-3
    assert set(count_nonzero_fractions(model.coef_, GROUPS)) == {0, 1}


def test_stream_approaches_the_optimum():
    X, y = simulate(6000, 12)
    model = Classifier(alpha=200, l1_ratio=1, feature_groups=GROUPS, random_state=0)
    for rows in np.array_split(np.arange(6000), 20):
        model.partial_fit(sp.csr_array(X[rows]), y[rows], classes=[0, 1])
    assert compute_relative_gap(model, X, y) < 0.03


def test_proximal_operator_with_unequal_steps_is_stationary():
    generator = torch.Generator().manual_seed(0)
    values, *logs = torch.randn(3, 400, dtype=torch.float64, generator=generator)
    lasso, step_sizes = (2 * logs[0].exp(), logs[1].exp())
    groups = torch.arange(400) % 100
    penalty = GroupPenalty(0 * lasso, lasso=lasso, groups=groups, group_count=100)
    result = penalty.apply_proximal_operator(values, step_sizes).view(4, 100)
    subgradient = (values.view(4, 100) - result) / (step_sizes * lasso).view(4, 100)
    weighted = lasso.view(4, 100) * result
    is_zero = weighted.norm(dim=0) == 0
    assert 0 < is_zero.sum() < 100
    assert (subgradient.norm(dim=0)[is_zero] <= 1).all()
    assert_allclose(
        subgradient[:, ~is_zero], (weighted / weighted.norm(dim=0))[:, ~is_zero], 0, 1e-5
    )


def test_weak_penalty_barely_shrinks_float32_parameters():
    values, lasso = torch.tensor([1.0, -2.0]), torch.full((2,), 1e-10)
    penalty = GroupPenalty(0 * lasso, lasso=lasso, groups=torch.zeros(2, dtype=int), group_count=1)
    assert_allclose(penalty.apply_proximal_operator(values, 1e-6), values)


def test_frozen_weight_keeps_the_objective_value():
    X, y = simulate(200, 12)
    model = Classifier(alpha=9, l1_ratio=1, feature_groups=GROUPS, warm_start=True).fit(X, y)
    coef, model.intercept_ = model.coef_.copy(), model.intercept_ + 1
    model.set_params(callbacks=[Freezer("*weight")]).fit(X, y)
    assert_array_equal(model.coef_, coef)
    problem = GroupProblem(model, X, y)
    assert_allclose(model.history_[-1, "train_loss"] * 200, problem.evaluate(problem.params)[0])
    assert compute_relative_gap(model, X, y) <= 1e-6


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "job": rng.choice(["a]", "b:c", "[d]", "e"], 400),
            "region": rng.choice(list("nsew"), 400),
            "age": rng.uniform(20, 70, 400),
            "smoke": rng.random(400) < 0.4,
            "debt": rng.normal(size=400),
        }
    )
    logits = 2 * (frame["job"] == "e") - ((frame["age"] - 45) / 15) ** 2 + frame["smoke"]
    return frame, (rng.random(400) < expit(logits)).astype(int)


FORMULAS = [
    "job + region + bs(age, df=4) + smoke + debt",
    "job * smoke + region * bs(age, knots=[30, 50])",
    "job / debt + C(region, contr.sum) + poly(age, 3):smoke",
    "0 + job + job:region",
]


@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_groups_from_formula_terms(table, formula, output):
    terms = Formula(formula).fit(table[0]).terms_
    models = [
        make_pipeline(Formula(formula), Classifier(alpha=2, l1_ratio=1, feature_groups=groups))
        .set_output(transform=output)
        .fit(*table)[-1]
        for groups in ("terms", terms)
    ]
    assert_array_equal(models[0].coef_, models[1].coef_)


def test_interaction_without_main_effects_is_grouped_by_its_column_names(table):
    model = Classifier(alpha=2, l1_ratio=1, feature_groups="terms")
    coefs = [
        make_pipeline(Formula(formula), model).fit(*table)[-1].coef_
        for formula in ("job:region", "region + job:region")
    ]
    assert_array_equal(*coefs)


def test_terms_reach_the_fits_of_other_interfaces(table):
    frame, y = table
    Y, formula = np.column_stack((y, 1 - y)), Formula(FORMULAS[0]).fit(frame)
    results = []
    for groups in ("terms", formula.terms_):
        model = Classifier(alpha=2, l1_ratio=1, feature_groups=groups)
        pipeline = make_pipeline(clone(formula), model).fit(frame, y)
        multilabel = clone(model).set_params(target_type="multilabel")
        search = TorchLogisticClassifierCV(
            alphas=[9, 2], l1_ratios=[1], feature_groups=groups, target_type="multilabel"
        )
        results.append(
            [
                multilabel.fit(formula.transform(frame), Y).coef_,
                search.fit(formula.transform(frame), Y).coef_,
                fit_many(model, formula.transform(frame), Y.T)[1].coef_,
                compute_influence(pipeline, frame, y).to_numpy(),
                validate_bootstrap(pipeline, frame, y, n_resamples=5).to_numpy(),
            ]
        )
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=1e-6)


def test_search_selects_the_true_terms_after_scaling(table):
    search = TorchLogisticClassifierCV(
        alphas="auto", l1_ratios=[1], refit="1se", feature_groups="terms"
    )
    pipeline = make_pipeline(Formula(FORMULAS[0]), StandardScaler(), search)
    with pytest.raises(ValueError, match=r"'terms' needs the names.*set_output"):
        pipeline.fit(*table)
    pipeline = pickle.loads(pickle.dumps(pipeline.set_output(transform="pandas").fit(*table)))
    assert set(pipeline[0].terms_[pipeline[-1].coef_[0] != 0]) == {"job", "bs(age, df=4)", "smoke"}


@pytest.mark.parametrize(
    "groups",
    [
        ["x", "y", "x", None, None],
        {"a": 7, "c": 7},
        pd.Series({"e": 2, "d": 1, "c": 0, "b": 3, "a": 0}),
        pd.Categorical(list("pqprs")),
        torch.tensor([5, 1, 5, 2, 3]),
        [1, "1", 1, 2.5, (1, 2)],
        list(np.array([5, 1, 5, 2, 3])),
        np.array([0.5, 1, 0.5, 2, 3]),
    ],
)
def test_forms_of_feature_groups(groups):
    X, y = simulate(200, 5)
    frame = pd.DataFrame(X, columns=list("abcde"))
    expected = Classifier(alpha=4, l1_ratio=1, feature_groups=[0, 1, 0, 2, 3]).fit(X, y).coef_
    model = Classifier(alpha=4, l1_ratio=1, feature_groups=groups).fit(frame, y)
    assert_allclose(model.coef_, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("params", "class_count", "message"),
    [
        ({"feature_groups": [0, 0]}, 2, "one label for each of the 3 features"),
        ({"feature_groups": 3}, 2, "one label for each of the 3 features"),
        (
            {"feature_groups": [[0, 1], [2], []]},
            2,
            r"\[0, 1\] for column 'a', which is not a label",
        ),
        ({"feature_groups": [0, np.nan, 1]}, 2, "nan for column 'b'"),
        ({"feature_groups": pd.array([0, None, 1], "Int64")}, 2, "for column 'b'"),
        ({"feature_groups": "abc"}, 2, "only string .* is 'terms'"),
        ({"feature_groups": {"first": ["a", "b"]}}, 2, r"not in X: \['first'\]"),
        ({"penalty_factor": {"b": 2}}, 2, "equal within each group.* 1 for 'a' and 2 for 'b'"),
        ({"bounds": {"b": (None, 2)}}, 2, r"'b' has bounds \(-inf, 2\).*None or 0"),
        ({"bounds": {"c": (None, 2)}}, 3, r"'c' has bounds"),
        ({"bounds": (0, None), "prior_coef": [1, 0, 0]}, 2, "'a' has bounds.*its prior_coef"),
    ],
)
def test_invalid_groups_name_the_cause(params, class_count, message):
    X, y = simulate(50, 3, class_count)
    model = Classifier(l1_ratio=1, feature_groups=[0, 0, 1]).set_params(**params)
    with pytest.raises(ValueError, match=message):
        model.fit(pd.DataFrame(X, columns=list("abc")), y)


def test_summary_refuses_a_group_lasso():
    X, y = simulate(100, 12)
    with pytest.raises(ValueError, match="no valid standard errors"):
        summarize(Classifier(l1_ratio=1, feature_groups=GROUPS).fit(X, y), X, y)
