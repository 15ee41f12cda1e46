"""Tests of several terms, profile intervals, and Brant's test."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import block_diag
from scipy.stats import chi2
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler
from test_summary import (
    FAMILIES,
    GROUPS,
    TABLE_X,
    TABLE_Y,
    create_covariance_options,
    create_frequency_options,
    fit_unpenalized,
    simulate_data,
)
from test_summary_against_r import (
    COVARIANCES,
    SMALL_FORMULA,
    VOTERS,
    assert_matches_r,
    create_pipeline,
    summarize_formula,
)

from skl_torch_logreg import (
    LogisticRegression,
    SeparationWarning,
    TorchOrdinalClassifier,
    summarize,
)

OUTCOMES = [
    ("vote", LogisticRegression),
    ("party", LogisticRegression),
    ("party", TorchOrdinalClassifier),
]


@pytest.mark.parametrize("drop", [None, "first"])
@pytest.mark.parametrize(("outcome", "estimator_type"), OUTCOMES)
@pytest.mark.parametrize("name", COVARIANCES)
def test_a_one_hot_column_is_one_term_with_or_without_a_reference(
    name, outcome, estimator_type, drop
):
    imputing_encoder = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(drop=drop)
    )
    encoder = make_column_transformer(
        (imputing_encoder, ["school"]), (StandardScaler(), slice("age", "age"))
    )
    model = make_pipeline(encoder, estimator_type(C=np.inf)).fit(VOTERS, VOTERS[outcome])
    actual = summarize(model, VOTERS, VOTERS[outcome], **COVARIANCES[name])
    expected = summarize_formula(SMALL_FORMULA, outcome, estimator_type, **COVARIANCES[name])
    pd.testing.assert_frame_equal(actual.term_tests(), expected.term_tests(), rtol=1e-4)
    for method in ("marginal_effects", "predict_interval"):
        frames = (getattr(summary, method)(VOTERS).sort_index() for summary in (actual, expected))
        pd.testing.assert_frame_equal(*frames, rtol=1e-3)


def test_a_spline_is_one_term():
    X, y = simulate_data()
    model = make_pipeline(SplineTransformer(3, 2), LogisticRegression(C=np.inf)).fit(X, y)
    assert summarize(model, X, y).term_tests()["df"].to_dict() == {"x0": 3, "x1": 3, "x2": 3}


def test_wald_test_accepts_terms_rows_and_classes():
    summary = summarize_formula(SMALL_FORMULA, "party")
    assert summary.wald_test(["school[college]", "school[degree]"]) == summary.wald_test("school")
    assert summary.wald_test(["school", "age", "school[degree]"]).df == 6
    z = summary.to_frame().loc[("republican", "age"), "z"]
    assert summary.wald_test(("republican", "age")).statistic == pytest.approx(z**2)
    for terms in ("schol", [], ["age", "x"]):
        with pytest.raises(ValueError, match=r"does not name terms.*school, age"):
            summary.wald_test(terms)


def test_invalid_wald_tests_raise():
    X, y = simulate_data()
    with pytest.raises(ValueError, match="penalised fit has no p-values"):
        summarize(fit_unpenalized(X, y, C=1), X, y).term_tests()
    with pytest.raises(ValueError, match="Wald tests mislead"):
        summarize(fit_unpenalized(X, y, firth=True), X, y).wald_test("x0")
    few_cluster_summary = summarize(
        fit_unpenalized(X, y), X, y, **create_covariance_options("cluster", GROUPS % 3)
    )
    assert few_cluster_summary.wald_test(["x0", "x1"]).df == 2
    with pytest.raises(ValueError, match="too few clusters"):
        few_cluster_summary.wald_test(["x0", "x1", "x2"])
    X = np.c_[X, np.where(GROUPS == 0, y, 0), X[:, 2]]
    with pytest.warns(SeparationWarning):
        summary = summarize(fit_unpenalized(X, y), X, y)
    assert summary.term_tests()["p_value"].isna().tolist() == [False, False, True, True, True]
    assert summary.wald_test(["x2", "x4"]).df == 1
    with pytest.raises(ValueError, match=r"x3 \(separated\)"):
        summary.wald_test(["x0", "x3"])


def test_invalid_lr_tests_raise():
    larger = summarize_formula(SMALL_FORMULA)
    y = VOTERS["vote"]
    first_rows = VOTERS[:500]
    for smaller, message in [
        (summarize_formula("income"), "it uses income"),
        (summarize_formula("school * age"), "must be the smaller"),
        (summarize_formula("age", "party"), "same rows and outcome"),
        (
            summarize(create_pipeline("age").fit(first_rows, y[:500]), first_rows, y[:500]),
            "same rows",
        ),
        (summarize_formula("age", **COVARIANCES["cluster"]), "clustered"),
        (summarize_formula("age", weight_type="sampling"), "do not count"),
        (summarize(create_pipeline("age", C=1).fit(VOTERS, y), VOTERS, y), "penalised"),
        (summarize(create_pipeline("age", firth=True).fit(VOTERS, y), VOTERS, y), "Firth"),
        (create_pipeline("age"), "Summary"),
    ]:
        with pytest.raises(ValueError, match=message):
            larger.lr_test(smaller)


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        ("bs(age, df=4)", "bs(age, df=5)"),
        ("bs(age, df=9)", "bs(age, df=10)"),
        ("log(income)", "income + age + school"),
        ("age + I(age ** 3)", "age + I(age ** 2) + school"),
        ("reader:age", "reader + age + school"),
    ],
)
@pytest.mark.parametrize(("outcome", "estimator_type"), OUTCOMES)
def test_lr_test_rejects_models_that_are_not_nested(outcome, estimator_type, smaller, larger):
    with pytest.raises(ValueError, match=r"not nested.*span"):
        summarize_formula(larger, outcome, estimator_type).lr_test(
            summarize_formula(smaller, outcome, estimator_type)
        )


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        ("bs(age, df=4)", "bs(age, df=6)"),  # the median is a knot of both
        ("age + I(age ** 2)", "bs(age, df=5)"),
        ("I(age + income)", "scale(age) + I(income + 1.7e9)"),
        ("region", "C(region) + age + I(2 * age)"),
    ],
)
@pytest.mark.parametrize(("outcome", "estimator_type"), OUTCOMES)
def test_lr_test_accepts_nested_models_in_any_basis(outcome, estimator_type, smaller, larger):
    smaller, larger = (
        summarize_formula(formula, outcome, estimator_type) for formula in (smaller, larger)
    )
    assert larger.lr_test(smaller).statistic == pytest.approx(smaller.deviance - larger.deviance)


@pytest.mark.parametrize("row_count", [40, 20_000])
@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array])
def test_nesting_of_unnamed_columns_intercepts_and_offsets(convert, row_count):
    X, y = simulate_data(row_count=row_count)

    def summarize_columns(columns, **params):
        return summarize(fit_unpenalized(convert(columns), y, **params), convert(columns), y)

    larger = summarize_columns(X[:, :2])
    with_offset = summarize_columns(X, bounds={0: (1, 1)})
    without_intercept = summarize_columns(X, fit_intercept=False)
    assert larger.lr_test(summarize_columns(3 * X[:, [1]] + 5)).df == 1
    assert larger.lr_test(summarize_columns(X[:, :2], fit_intercept=False)).df == 1
    assert larger.lr_test(summarize_columns(X[:, :2], bounds={0: (1, 1)})).df == 1
    assert with_offset.lr_test(summarize_columns(X[:, :2], bounds={0: (1, 1)})).df == 1
    for summary, smaller in [
        (larger, summarize_columns(X[:, [2]])),
        (without_intercept, summarize_columns(X[:, [1]])),
        (with_offset, summarize_columns(X[:, [1]])),
    ]:
        with pytest.raises(ValueError, match=r"not nested.*span"):
            summary.lr_test(smaller)


def test_lr_test_rejects_another_outcome_with_the_same_class_totals():
    X, y = simulate_data()
    smaller = summarize(fit_unpenalized(X[:, :1], y[::-1]), X[:, :1], y[::-1])
    with pytest.raises(ValueError, match="same rows and outcome"):
        summarize(fit_unpenalized(X, y), X, y).lr_test(smaller)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("binary_drop1", ("school + age + reader",)),
        ("ordinal_drop1", (SMALL_FORMULA, "party", TorchOrdinalClassifier)),
    ],
)
def test_term_tests_after_a_profile_are_likelihood_ratio_tests(name, model):
    summary = summarize_formula(*model, ci="profile")
    assert_matches_r(summary.term_tests(), name)
    assert summary.term_tests().loc["age", "p_value"] == summary.to_frame().loc["age", "p_value"]
    assert summary.wald_test("school") == summarize_formula(*model).wald_test("school")


def test_multinomial_term_tests_after_a_profile():
    summary = summarize_formula(SMALL_FORMULA, "party", ci="profile")
    expected = [
        summary.lr_test(summarize_formula(formula, "party")) for formula in ("age", "school")
    ]
    assert_allclose(summary.term_tests(), expected, rtol=1e-5)


def test_firth_on_the_textbook_table(get_shared_path):
    X = pd.read_csv(get_shared_path("sex2.csv"))
    y = X.pop("case")
    model = fit_unpenalized(X, y, firth=True)
    dia_row = summarize(model, X, y).to_frame().loc["dia"]
    # logistf(case ~ ., sex2)
    assert_allclose(dia_row[["ci_low", "ci_high", "p_value"]], [0.774568, 8.030294, 0.004952], 1e-3)
    wald = summarize(model, X, y, ci="wald")
    assert wald.to_frame().loc["dia", "p_value"] == pytest.approx(0.065, abs=1e-3)
    assert "Wald's" in repr(wald)


@pytest.mark.parametrize(("estimator_type", "class_count"), [FAMILIES[0], FAMILIES[2]])
@pytest.mark.parametrize("seed", range(4))
def test_the_deviance_change_at_a_profile_limit_is_the_critical_value(
    seed, estimator_type, class_count
):
    rng = np.random.default_rng(seed)
    X, y = simulate_data(class_count, 40)
    X = X * 10.0 ** rng.integers(-3, 4, 3) + [0, 0, 1e4]
    weights = rng.integers(1, 4, 40)
    summary = summarize(
        fit_unpenalized(X, y, estimator_type, weights),
        X,
        y,
        **create_frequency_options(weights),
        ci="profile",
    )
    row = summary.to_frame().loc["x0"]
    for value, deviance_change in [(row.ci_low, 3.841459), (row.ci_high, 3.841459), (0, row.z**2)]:
        constrained_model = fit_unpenalized(
            X, y, estimator_type, weights, bounds={0: (value, value)}
        )
        deviance = summarize(constrained_model, X, y, **create_frequency_options(weights)).deviance
        assert deviance - summary.deviance == pytest.approx(deviance_change, rel=1e-4)


def test_a_multinomial_profile_of_a_saturated_table_is_the_binary_one():
    X = np.r_[TABLE_X, [[0], [0], [1]]]
    y = np.r_[TABLE_Y, 2, 2, 2]
    actual = summarize(fit_unpenalized(X, y), X, y, ci="profile").to_frame().loc[1]
    expected = summarize(
        fit_unpenalized(TABLE_X, TABLE_Y), TABLE_X, TABLE_Y, ci="profile"
    ).to_frame()
    pd.testing.assert_frame_equal(actual, expected, check_names=False, rtol=1e-4)


def test_a_profile_omits_separated_rows_and_collinear_columns():
    X, y = simulate_data()
    is_separated = (y == 1) & (GROUPS < 3)
    extended_X = np.c_[X, is_separated, X[:, 2]]
    with pytest.warns(SeparationWarning):
        actual = summarize(fit_unpenalized(extended_X, y), extended_X, y, ci="profile").to_frame()
    X = X[~is_separated]
    y = y[~is_separated]
    expected = summarize(fit_unpenalized(X, y), X, y, ci="profile").to_frame()
    assert_allclose(actual[:3], expected[:3], rtol=1e-3)
    assert actual["ci_low"][3:].isna().all()


def compute_reference_brant_tests(X, y, groups):
    Z = sm.add_constant(X)
    thresholds = range(y.max())
    fits = [sm.Logit(y > threshold, Z).fit(disp=0) for threshold in thresholds]
    p = [fit.predict() for fit in fits]
    bread = block_diag(*(fit.cov_params() for fit in fits))
    if groups is None:
        weights = [[p[max(j, k)] - p[j] * p[k] for k in thresholds] for j in thresholds]
        meat = np.block([[Z.T * w @ Z for w in row] for row in weights])
    else:
        gradients = np.hstack([fit.model.score_obs(fit.params) for fit in fits])
        totals = pd.DataFrame(gradients).groupby(groups).sum().to_numpy()
        meat = totals.T @ totals * 40 / 39 * 299 / (300 - 6)
    for slopes in (np.eye(4)[1:], *np.eye(4)[1:, None]):
        contrasts = np.kron(np.diff(np.eye(len(thresholds)), axis=0), slopes)
        differences = contrasts @ np.concatenate([fit.params for fit in fits])
        statistic = differences @ np.linalg.solve(
            contrasts @ bread @ meat @ bread @ contrasts.T, differences
        )
        yield statistic, len(contrasts), chi2.sf(statistic, len(contrasts))


@pytest.mark.parametrize("cov_type", ["nonrobust", "cluster"])
def test_brant(cov_type):
    X, y = simulate_data(4)
    options = create_covariance_options(cov_type)
    actual = summarize(
        fit_unpenalized(X, y, TorchOrdinalClassifier), X, y, **options
    ).proportional_odds_test()
    assert list(actual.index) == ["overall", "x0", "x1", "x2"]
    assert_allclose(actual, list(compute_reference_brant_tests(X, y, options["groups"])), rtol=1e-5)


def test_a_violation_of_proportional_odds_is_printed():
    X, y = simulate_data(3, 900)
    assert "violated" not in repr(summarize(fit_unpenalized(X, y, TorchOrdinalClassifier), X, y))
    y = np.where((X[:, 2] > 0.5) & (y == 1), 2, y)
    text = repr(summarize(fit_unpenalized(X, y, TorchOrdinalClassifier), X, y))
    assert "Brant's test" in text
    assert "Proportional odds are violated for x2" in text


def test_brant_on_wines_whose_binary_fits_cross(get_shared_path):
    X = pd.read_csv(get_shared_path("winequality_white.csv.gz"))
    y = X.pop("quality")
    tests = summarize(fit_unpenalized(X, y, TorchOrdinalClassifier), X, y).proportional_odds_test()
    assert tests.notna().all(axis=None)
    assert tests.loc["overall", "p_value"] < 1e-10


@pytest.mark.parametrize(
    ("estimator_type", "C", "message"),
    [(LogisticRegression, np.inf, "ordinal model"), (TorchOrdinalClassifier, 1, "alpha=0")],
)
def test_an_inapplicable_brant_test_raises_with_the_reason(estimator_type, C, message):
    X, y = simulate_data(3)
    with pytest.raises(ValueError, match=message):
        summarize(fit_unpenalized(X, y, estimator_type, C=C), X, y).proportional_odds_test()
