"""A summary's numbers on a real survey, against the output of the scripts in `r/`."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from r.election import load_election
from sklearn.pipeline import make_pipeline

from skl_torch_logreg import Formula, LogisticRegression, TorchOrdinalClassifier, summarize

R_RESULTS = {
    name: values
    for file_name in ("reference.json", "designs.json")
    for name, values in json.loads(
        (Path(__file__).parents[1] / "r" / file_name).read_text()
    ).items()
}
VOTERS = load_election()
LARGE_FORMULA = "school * reader + bs(age, df=4) + log(income)"
SMALL_FORMULA = "school + age"
COVARIANCES = {
    **{name: {"cov_type": name} for name in ("nonrobust", "HC0", "HC1", "HC3")},
    "cluster": {"cov_type": "cluster", "groups": VOTERS["place"]},
    "two_way": {"cov_type": "cluster", "groups": VOTERS[["place", "age"]]},
}


def assert_matches_r(actual, name, rtol=2e-4, atol=0):
    assert_allclose(np.ravel(actual).astype(float), R_RESULTS[name], rtol, atol)


def create_pipeline(formula, estimator_type=LogisticRegression, **params):
    return make_pipeline(Formula(formula), estimator_type(**{"C": np.inf, **params}))


@cache
def fit_formula(formula, outcome="vote", estimator_type=LogisticRegression):
    return create_pipeline(formula, estimator_type).fit(VOTERS, VOTERS[outcome])


def summarize_formula(formula, outcome="vote", estimator_type=LogisticRegression, **options):
    return summarize(
        fit_formula(formula, outcome, estimator_type), VOTERS, VOTERS[outcome], **options
    )


@pytest.mark.parametrize("name", COVARIANCES)
def test_binary(name):
    summary = summarize_formula(LARGE_FORMULA, **COVARIANCES[name])
    assert_matches_r(summary.coef, "binary_coef")
    assert_matches_r(summary.std_err, f"binary_se_{name}")
    covariances = summary.cov_params()[["school[college]", "log(income)"]]
    assert_matches_r(covariances, f"binary_cov_{name}", atol=1e-7)
    tests = [summary.wald_test(term) for term in ("school", "bs(age, df=4)", "school:reader")]
    assert_matches_r(tests, f"binary_wald_{name}")
    assert_allclose(summary.term_tests().loc[["bs(age, df=4)", "school:reader"]], tests[1:])
    effects = summary.marginal_effects(VOTERS).loc[["age", "income", "reader", "school"]]
    assert_matches_r(effects[["effect", "std_err"]], f"binary_slopes_{name}", rtol=1e-3)
    contrasts = ["slope", "slope", "1 - 0", "college - basic", "degree - basic"]
    assert effects["contrast"].tolist() == contrasts


def test_binary_likelihood_ratio():
    assert_matches_r(
        summarize_formula(LARGE_FORMULA).lr_test(summarize_formula(SMALL_FORMULA)), "binary_lr"
    )


def test_binary_prediction_intervals():
    assert_matches_r(
        summarize_formula(LARGE_FORMULA).predict_interval(VOTERS[:4]), "binary_interval"
    )


def test_binary_profile():
    table = summarize_formula(SMALL_FORMULA, ci="profile").to_frame()
    assert_matches_r(table[["ci_low", "ci_high"]], "binary_profile", atol=2e-5)  # R interpolates
    without_age = summarize_formula(SMALL_FORMULA).lr_test(summarize_formula("school"))
    assert table.loc["age", "p_value"] == pytest.approx(without_age.p_value, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("weights", {}),
        ("weights", {"cov_type": "HC0"}),
        ("strata", {"strata": VOTERS["region"]}),
        ("clusters", {"groups": VOTERS["place"]}),
        ("both", {"groups": VOTERS["place"] // 5, "strata": VOTERS["region"]}),
        ("domain", {"groups": VOTERS["place"], "strata": VOTERS["region"], "cov_type": "cluster"}),
    ],
)
def test_survey(name, options):
    y = VOTERS["vote"]
    weights = VOTERS["weight"]
    if name == "domain":
        weights = weights.where(VOTERS["age"] > 60, 0.0)
    model = create_pipeline(SMALL_FORMULA).fit(VOTERS, y, logisticregression__sample_weight=weights)
    summary = summarize(model, VOTERS, y, sample_weight=weights, **options)
    assert_matches_r(summary.to_frame().loc[:, :"ci_high"], f"survey_{name}")
    assert_matches_r(summary.wald_test("school"), f"survey_wald_{name}")
    assert summary.weight_type == "sampling"
    assert "sampling weights" in repr(summary)
    assert np.isnan([summary.aic, summary.lr_p_value]).all()


def test_multinomial():
    summary = summarize_formula("school + age + reader", "party")
    assert_matches_r(summary.cov_params(), "multinomial_cov", atol=1e-9)
    assert_matches_r(summary.term_tests().loc["school", "statistic"], "multinomial_wald")
    assert summary.wald_test("school").df == 4
    assert_matches_r(summary.lr_test(summarize_formula("age", "party")), "multinomial_lr")
    effects = summary.marginal_effects(VOTERS, columns=["age", "reader"]).sort_index(level=1)
    assert_matches_r(effects[["effect", "std_err"]], "multinomial_slopes", rtol=1e-3)


def test_ordinal():
    model = "school + age + reader", "party", TorchOrdinalClassifier
    summary = summarize_formula(*model)
    assert_matches_r(summary.cov_params(), "ordinal_cov", atol=1e-9)
    assert_matches_r(summarize_formula(*model, cov_type="HC0").std_err, "ordinal_se_HC0")
    assert_matches_r(summary.predict_interval(VOTERS[:2]), "ordinal_interval")
    effects = summary.marginal_effects(VOTERS, columns=["age", "reader"]).sort_index(level=1)
    assert_matches_r(effects[["effect", "std_err"]], "ordinal_slopes", rtol=1e-3)
    profile = summarize_formula(*model, ci="profile").to_frame()[["ci_low", "ci_high"]]
    assert_matches_r(profile[2:], "ordinal_profile", atol=2e-5)


def test_firth():
    first_rows = VOTERS[:45]
    model = create_pipeline("school + age + reader", firth=True).fit(first_rows, first_rows["vote"])
    summary = summarize(model, first_rows, first_rows["vote"])
    assert_matches_r(summary.to_frame()[["coef", "ci_low", "ci_high", "p_value"]], "firth", 1e-3)
    assert_matches_r(summary.term_tests(), "firth_terms", rtol=1e-3)
    assert "profile likelihood" in repr(summary)
