"""Marginal effects and intervals for predictions."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from test_summary import FAMILIES, fit_unpenalized, simulate_data
from test_summary_against_r import (
    LARGE_FORMULA,
    SMALL_FORMULA,
    VOTERS,
    create_pipeline,
    fit_formula,
    summarize_formula,
)

from skl_torch_logreg import Formula, LogisticRegression, SeparationWarning, summarize

VOTE = VOTERS["vote"]


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, np.float32, pd.DataFrame])
@pytest.mark.parametrize(("class_count", "baseline_type"), [(2, sm.Logit), (3, sm.MNLogit)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_effects_of_untransformed_columns(fit_intercept, class_count, baseline_type, convert):
    X, y = simulate_data(class_count)
    expected = (
        baseline_type(y, sm.add_constant(X) if fit_intercept else X).fit(disp=0).get_margeff()
    )
    X = convert(X)
    effects = summarize(fit_unpenalized(X, y, fit_intercept=fit_intercept), X, y).marginal_effects(
        X
    )
    assert_allclose(effects["effect"], expected.margeff.T.ravel(), atol=1e-6)
    assert_allclose(effects["std_err"], expected.margeff_se.T.ravel(), rtol=1e-4)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("later_steps", [[], [StandardScaler()]])
def test_effects_are_invariant_to_the_frame_type_and_scaling(later_steps, convert):
    X = convert(VOTERS)
    model = make_pipeline(Formula(LARGE_FORMULA), *later_steps, LogisticRegression(C=np.inf)).fit(
        X, VOTE
    )
    actual = summarize(model, X, VOTE)
    expected = summarize_formula(LARGE_FORMULA)
    for method in ("marginal_effects", "predict_interval"):
        pair = getattr(actual, method)(X), getattr(expected, method)(VOTERS)
        pd.testing.assert_frame_equal(*pair, rtol=1e-4)


def test_numeric_levels_are_compared_with_the_reference():
    model = make_pipeline(
        Formula("C(region)", reference={"region": 2}), LogisticRegression(C=np.inf)
    )
    effects = summarize(model.fit(VOTERS, VOTE), VOTERS, VOTE).marginal_effects(VOTERS[:1])
    proportions = VOTE.groupby(VOTERS["region"]).mean()
    assert effects["contrast"].tolist() == ["0 - 2", "1 - 2", "3 - 2", "4 - 2"]
    assert_allclose(effects["effect"], proportions.drop(2) - proportions[2], atol=1e-6)


def test_effects_through_a_step_without_feature_names():
    encoder = make_column_transformer(
        (OneHotEncoder(drop="first"), ["school"]), (FunctionTransformer(np.log), ["income"])
    )
    model = make_pipeline(encoder, LogisticRegression(C=np.inf)).fit(VOTERS, VOTE)
    actual = summarize(model, VOTERS, VOTE).marginal_effects(VOTERS)
    expected = summarize_formula("school + log(income)").marginal_effects(VOTERS)
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)


def test_an_expression_of_two_columns_is_an_interaction():
    actual = summarize_formula("reader + age + I(reader * age)").marginal_effects(VOTERS)
    pd.testing.assert_frame_equal(
        actual, summarize_formula("reader * age").marginal_effects(VOTERS)
    )


def test_effect_weights_equal_repeated_rows():
    summary = summarize_formula(LARGE_FORMULA)
    counts = np.arange(len(VOTERS)) % 3
    weighted = summary.marginal_effects(VOTERS, sample_weight=counts)
    repeated = summary.marginal_effects(VOTERS.loc[VOTERS.index.repeat(counts)])
    pd.testing.assert_frame_equal(weighted, repeated, rtol=1e-5)


def test_a_slope_is_averaged_over_the_rows_that_have_a_value():
    X = VOTERS.assign(age=VOTERS["age"].where(VOTERS.index % 4 > 0))
    model = make_pipeline(
        make_column_transformer((SimpleImputer(), ["age"])), LogisticRegression(C=np.inf)
    ).fit(X, VOTE)
    p = model.predict_proba(X.dropna())[:, 1]
    effects = summarize(model, X, VOTE).marginal_effects(X)
    assert_allclose(effects["effect"], model[-1].coef_[0] * np.mean(p * (1 - p)), rtol=1e-6)


@pytest.mark.parametrize("formula", ["I(age >= 50)", "I(age > 50.5)"])
def test_a_step_function_has_no_slope(formula):
    effect = summarize_formula(formula).marginal_effects(VOTERS).loc["age"]
    assert np.isnan([effect["effect"], effect["std_err"]]).all()
    assert "step function" in effect["note"]


def simulate_spending():
    """Half of `spend` is 0."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"spend": rng.exponential(5, 2000) * (np.arange(2000) % 2)})
    return X.assign(age=rng.normal(size=2000)), rng.binomial(1, expit(0.1 * X["spend"] - 0.5))


@pytest.mark.parametrize("later_steps", [[], [StandardScaler()]])
@pytest.mark.parametrize("threshold", ["spend > 0", "spend <= 0", "spend > 3"])
@pytest.mark.parametrize("jump", [1e-6, 0.01, 2])
@pytest.mark.filterwarnings("ignore:Perfect separation")  # statsmodels, about an exact fit
def test_a_jump_of_any_size_is_excluded_from_the_slope(jump, threshold, later_steps):
    X, _ = simulate_spending()
    Z = np.c_[np.ones(len(X)), X["spend"], X.eval(threshold)]
    y = expit(Z @ [-0.5, 0.1, jump])  # as proportions, for which the fit recovers `jump`
    estimator = LogisticRegression(alpha=0, target_type="proportions", tol=1e-10)
    model = make_pipeline(Formula(f"spend + I({threshold})"), *later_steps, estimator).fit(X, y)
    actual = summarize(model, X, y, cov_type="nonrobust").marginal_effects(X).loc["spend"]
    expected = sm.GLM(y, Z, sm.families.Binomial()).fit().get_margeff()
    assert actual["effect"] == pytest.approx(expected.margeff[0], rel=1e-4)
    assert actual["std_err"] == pytest.approx(expected.margeff_se[0], rel=1e-4)
    assert "jumps" in actual["note"]


@pytest.mark.parametrize("later_steps", [[], [StandardScaler()]])
@pytest.mark.parametrize(
    "term", ["sqrt(spend)", "sqrt(abs(spend))", "spend + np.sign(spend)", "spend + I(spend == 0)"]
)
def test_no_finite_derivative_gives_nan_and_a_note(term, later_steps):
    X, y = simulate_spending()
    model = make_pipeline(Formula(f"{term} + age"), *later_steps, LogisticRegression(alpha=0))
    effects = summarize(model.fit(X, y), X, y).marginal_effects(X)
    assert effects["effect"].isna().tolist() == [True, False]
    assert effects["note"].tolist() == ["no slope: no finite derivative in 1,000 of the rows", ""]


@pytest.mark.parametrize(
    ("formula", "derivative", "includes_zeros"),
    [
        ("sqrt(spend)", lambda x: 0.5 / np.sqrt(x), False),
        ("I(spend ** 1.5)", lambda x: 1.5 * np.sqrt(x), True),
        ("I(spend ** 2)", lambda x: 2 * x, True),
    ],
)
def test_slopes_at_the_limit_of_the_domain(formula, derivative, includes_zeros):
    X, y = simulate_spending()
    model = create_pipeline(formula).fit(X, y)
    mask = (X["spend"] > 0) | includes_zeros
    actual = summarize(model, X, y).marginal_effects(X, sample_weight=mask).loc["spend"]
    p = model.predict_proba(X[mask])[:, 1]
    expected = model[-1].coef_[0, 0] * np.mean(p * (1 - p) * derivative(X["spend"][mask]))
    assert (actual["effect"], actual["note"]) == (pytest.approx(expected, rel=1e-3), "")


def test_slopes_through_a_sparse_interaction():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"site": np.arange(6000) % 60, "dose": rng.uniform(1, 9, 6000)})
    y = rng.binomial(1, expit(np.log(X["dose"]) - 1.5))
    model = create_pipeline("C(site):log(dose)").fit(X, y)
    upper, lower = (
        model.predict_proba(X.assign(dose=X["dose"] + step))[:, 1] for step in (1e-5, -1e-5)
    )
    actual = summarize(model, X, y).marginal_effects(X, columns="dose")
    assert_allclose(actual["effect"], np.mean(upper - lower) / 2e-5, rtol=1e-6)


def test_results_that_depend_on_a_separated_level_have_no_std_err():
    X = VOTERS.assign(school=VOTERS["school"].mask((VOTE == 1) & (VOTERS.index < 60), "sure"))
    with pytest.warns(SeparationWarning):
        summary = summarize(create_pipeline(SMALL_FORMULA).fit(X, VOTE), X, VOTE)
    assert summary.marginal_effects(X)["std_err"].isna().tolist() == [False, False, True, False]
    assert summary.predict_interval(X)["ci_low"].isna().equals(X["school"] == "sure")


@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
def test_intervals_do_not_depend_on_offsets_or_on_redundant_columns(estimator_type, class_count):
    X, y = simulate_data(class_count)
    expected = summarize(fit_unpenalized(X, y, estimator_type), X, y).predict_interval(X)
    X = np.c_[X + np.array([1.7e9, 0, 0]), X[:, 1] - X[:, 2]]
    model = fit_unpenalized(X, y, estimator_type)
    summary = summarize(model, X, y)
    actual = summary.predict_interval(X)
    assert_allclose(actual, expected, rtol=1e-4)
    probabilities = model.predict_proba(X)
    modelled_probabilities = probabilities[:, 1] if class_count == 2 else probabilities.ravel()
    assert_allclose(actual["probability"], modelled_probabilities, 1e-5)
    assert summary.marginal_effects(X)["effect"].isna().tolist()[:4] == [False, True, True, True]


def test_the_interval_of_a_multinomial_probability():
    X = np.repeat([[0.0], [1.0]], 30, axis=0)
    counts = np.array([5, 10, 15, 20, 6, 4])
    y = np.repeat([0, 1, 2, 0, 1, 2], counts)
    actual = summarize(fit_unpenalized(X, y), X, y, alpha=0.1, reference=1).predict_interval(
        X[[0, -1]]
    )
    half_width = 1.644854 * np.sqrt(1 / counts + 1 / (30 - counts))
    expected = expit(np.log(counts / (30 - counts))[:, None] + np.outer(half_width, [0, -1, 1]))
    assert_allclose(actual, expected, rtol=1e-5)


def test_predict_interval_ignores_a_refit_and_preserves_the_index():
    model = create_pipeline(LARGE_FORMULA).fit(VOTERS, VOTE)
    summary = pickle.loads(pickle.dumps(summarize(model, VOTERS, VOTE)))
    model.fit(VOTERS[:300], VOTE[:300])
    actual = summary.predict_interval(VOTERS[5:9])
    assert list(actual.index) == [5, 6, 7, 8]
    assert_allclose(
        actual["probability"], fit_formula(LARGE_FORMULA).predict_proba(VOTERS[5:9])[:, 1]
    )


def test_invalid_rows_and_columns_raise():
    X = VOTERS[["age", "income"]]
    summary = summarize(fit_unpenalized(X, VOTE), X, VOTE)
    for method in (summary.predict_interval, summary.marginal_effects):
        for invalid_X, message in [
            (X[["income", "age"]], "in that order"),
            (X.to_numpy()[:, :1], "1 features"),
            (X.assign(age=np.nan), "NaN.*age"),
        ]:
            with pytest.raises(ValueError, match=message):
                method(invalid_X)
    with pytest.raises(ValueError, match="columns that the model uses"):
        summary.marginal_effects(X, columns=["vote"])


@pytest.mark.parametrize("later_steps", [[], [StandardScaler()]])
def test_formula_takes_integer_column_names(later_steps):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 2)), columns=[2020, 5])
    y = rng.random(200) < 0.5

    def compute_effects(X):
        model = make_pipeline(Formula("`2020` * `5`"), *later_steps, LogisticRegression(alpha=0))
        return summarize(model.fit(X, y), X, y).marginal_effects(X)

    pd.testing.assert_frame_equal(compute_effects(X), compute_effects(X.rename(columns=str)))
