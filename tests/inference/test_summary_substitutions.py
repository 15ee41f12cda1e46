"""A summary never substitutes another level, set of weights or variance for the requested one."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.special import expit, softmax
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skl_torch_logreg import Formula, LogisticRegression, TorchOrdinalClassifier, summarize
from skl_torch_logreg.plot import OddsRatioDisplay

RNG = np.random.default_rng(0)
JOBS = ["casual", "fixed", "freelance", "retired"]
X = pd.DataFrame(
    {"job": pd.Categorical(RNG.choice(JOBS[1:], 300), JOBS), "age": RNG.normal(40, 10, 300)}
)
LATENT = 0.05 * (X["age"] - 40) + (X["job"] == "freelance") + RNG.logistic(size=300)
Y = (LATENT > 0).astype(int)
ROWS = pd.DataFrame({"job": ["casual", "freelance"], "age": 30.0})
UNSEEN_NOTE = "depends on a level that no training row has"


def summarize_steps(steps, X=X, y=Y, estimator_type=LogisticRegression):
    return summarize(make_pipeline(*steps, estimator_type(alpha=0)).fit(X, y), X, y)


def create_encoder(**options):
    return make_column_transformer((OneHotEncoder(**options), ["job"]), (StandardScaler(), ["age"]))


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize(
    ("steps", "class_count", "estimator_type"),
    [
        ([Formula("job + age")], 2, LogisticRegression),
        ([Formula("job * age")], 3, LogisticRegression),
        ([Formula("C(job, contr.sum) + age"), StandardScaler()], 3, TorchOrdinalClassifier),
        ([FrozenEstimator(Formula("job + age").fit(X))], 2, LogisticRegression),
        ([create_encoder(drop="first", handle_unknown="ignore")], 2, LogisticRegression),
    ],
)
def test_a_level_without_rows_gives_nan_and_a_note(steps, class_count, estimator_type):
    y = pd.qcut(LATENT, class_count, labels=False)
    summary = summarize_steps(steps, X, y, estimator_type)
    intervals = summary.predict_interval(ROWS)
    assert intervals.loc[0].isna().all(axis=None)
    assert_allclose(intervals.loc[[1]], summary.predict_interval(ROWS[1:]))
    assert UNSEEN_NOTE in intervals.attrs["notes"][-1]
    contrasts = summary.estimate_contrast(ROWS, X[:1])
    assert contrasts.loc[[0]].drop(columns="note").isna().all(axis=None)
    assert contrasts.loc[[1]].notna().all(axis=None)
    assert set(summary.estimate_contrast(X[:3], ROWS[:1])["note"]) == {UNSEEN_NOTE}
    effects = summary.marginal_effects(ROWS)
    assert effects["effect"].isna().all() and set(effects["note"]) == {UNSEEN_NOTE}
    weighted_effects = summary.marginal_effects(ROWS, sample_weight=[0, 1])
    assert_frame_equal(weighted_effects, summary.marginal_effects(ROWS[1:]), rtol=1e-4)


def test_an_undeclared_level_gives_nan_under_most_common():
    frame = pl.from_pandas(X.astype({"job": str}))
    summary = summarize_steps([Formula("job + age", handle_unknown="most_common")], frame)
    probabilities = summary.predict_interval(pl.from_pandas(ROWS))["probability"]
    assert probabilities.isna().tolist() == [True, False]


@pytest.mark.parametrize(
    "step", [Formula(f"C(job, levels={JOBS}) + age"), create_encoder(categories=[JOBS])]
)
def test_a_level_with_an_empty_column_gives_nan_and_a_note(step):
    intervals = summarize_steps([step]).predict_interval(ROWS)
    assert intervals.loc[0].isna().all()
    assert_allclose(intervals[1:], summarize_steps([Formula(".")]).predict_interval(ROWS[1:]), 1e-4)
    assert "not identified" in intervals.attrs["notes"][-1]


@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        (Formula("job + age"), "fixed"),
        (Formula("job + age", reference={"job": "casual"}), X["job"].mode()[0]),
        (Formula("C(job, Treatment('casual')) + age"), X["job"].mode()[0]),
    ],
)
def test_a_reference_without_rows_has_a_note(formula, reference):
    summary = summarize_steps([formula])
    (note,) = (note for note in summary.notes if "No training rows: job[casual]" in note)
    assert note.endswith(f"The reference is job[{reference}].")
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert note in OddsRatioDisplay.from_summary(summary, ax=axes).notes


@pytest.mark.parametrize("weight_type", ["frequency", "sampling"])
def test_marginal_effects_of_a_weighted_fit_need_weights(weight_type):
    weights = np.where(X["age"] > 45, 9, 1)
    model = LogisticRegression(alpha=0).fit(X[["age"]], Y, weights)
    summary = summarize(model, X[["age"]], Y, sample_weight=weights, weight_type=weight_type)
    with pytest.raises(ValueError, match="needs the sample_weight"):
        summary.marginal_effects(X[["age"]])
    slopes = model.coef_.item() * model.predict_proba(X[["age"]]).prod(axis=1)
    for sample_weight, expected in (weights, np.average(slopes, 0, weights)), (1, slopes.mean()):
        effects = summary.marginal_effects(X[["age"]], sample_weight=sample_weight)
        assert effects["effect"].item() == pytest.approx(expected)


def test_marginal_effects_of_an_unweighted_survey_need_no_weights():
    model = LogisticRegression(alpha=0).fit(X[["age"]], Y)
    summary = summarize(model, X[["age"]], Y, strata=np.arange(300) % 3)
    expected = summarize(model, X[["age"]], Y).marginal_effects(X[["age"]])["effect"]
    assert_allclose(summary.marginal_effects(X[["age"]])["effect"], expected)


def summarize_proportions(y, weights=None, params=None, **options):
    model = LogisticRegression(**{"alpha": 0, "target_type": "proportions"} | (params or {}))
    return summarize(
        model.fit(X[["age"]], y, weights), X[["age"]], y, sample_weight=weights, **options
    )


@pytest.mark.parametrize("weights", [None, np.ones(300)])
def test_proportions_without_trials_get_robust_errors(weights):
    y = expit(LATENT / 3)
    glm = sm.GLM(y, sm.add_constant(X["age"]), sm.families.Binomial())
    summary = summarize_proportions(y, weights)
    assert_allclose(summary.std_err, glm.fit(cov_type="HC0").bse, rtol=1e-5)
    assert np.isnan([summary.lr_p_value, summary.aic, summary.log_likelihood]).all()
    assert "no numbers of trials" in " ".join(summary.notes) and "nan" not in str(summary)
    binomial = summarize_proportions(y, weights, cov_type="nonrobust")
    assert_allclose(binomial.std_err, glm.fit().bse, rtol=1e-5)


def test_multinomial_proportions_without_trials_get_robust_errors():
    y = softmax(np.outer(LATENT, [0, 0.3, -0.2]), axis=1)
    expected = summarize_proportions(y, cov_type="HC0").std_err
    assert_allclose(summarize_proportions(y).std_err, expected)


def test_proportions_of_zeros_and_ones_are_single_trials():
    assert_allclose(summarize_proportions(Y).std_err, summarize_steps([], X[["age"]]).std_err, 1e-5)


@pytest.mark.parametrize(
    "options", [{"params": {"alpha": 1}}, {"params": {"firth": True}}, {"ci": "profile"}]
)
def test_a_method_that_needs_the_variance_of_proportions_raises(options):
    with pytest.raises(ValueError, match=r"no known variance.*cov_type='nonrobust'"):
        summarize_proportions(expit(LATENT), **options)
    assert (summarize_proportions(expit(LATENT), cov_type="nonrobust", **options).std_err > 0).all()
