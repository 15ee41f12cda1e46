"""`Summary.estimate_contrast`, against R and against the predictions of the fitted Pipeline."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from r.cbpp import CBPP, fit_and_summarize
from scipy import sparse, stats
from scipy.special import logit
from sklearn.pipeline import make_pipeline

from skl_torch_logreg import (
    Formula,
    LogisticRegression,
    SeparationWarning,
    TorchOrdinalClassifier,
    summarize,
)

RNG = np.random.default_rng(0)
X = pd.DataFrame({"age": RNG.normal(50, 10, 400), "diet": RNG.choice(["a", "b", "c"], 400)})
LEVELS = np.digitize(
    0.05 * X["age"] + np.where(X["diet"] == "b", 1, 0) + RNG.logistic(size=400), [2, 3.5]
)
Y = LEVELS > 1
ROWS = pd.DataFrame({"age": [60.0, 45.0], "diet": ["b", "c"]}, index=["first", "second"])
REFERENCE = pd.DataFrame({"age": [50.0], "diet": ["a"]})
NUMERIC_COLUMNS = ["odds_ratio", "odds_ratio_low", "odds_ratio_high", "std_err", "p_value"]


def fit_pipeline(formula, y=Y, estimator_type=LogisticRegression, data=X, **params):
    return make_pipeline(Formula(formula), estimator_type(**{"alpha": 0, **params})).fit(data, y)


# m <- glm(cbind(incidence, size - incidence) ~ factor(period) * size, binomial, cbpp)
# L <- c(0, 1, 0, 0, 10, 20, 0, 0); exp(L %*% coef(m)); sqrt(L %*% V %*% L)
@pytest.mark.parametrize(
    ("options", "std_err", "p_value"),
    [
        ({}, 0.3808936301, 0.0048963819),  # V <- vcov(m)
        ({"cov_type": "HC0"}, 0.499703497, 0.031971390),  # V <- vcovHC(m, type = "HC0")
        ({"cov_type": "HC1"}, 0.539741465, 0.047070039),
        ({"cov_type": "HC3"}, 0.80596627, 0.18359473),
        # V <- vcovCL(m, cbpp$herd, type = "HC1")
        ({"cov_type": "cluster", "groups": CBPP["herd"]}, 0.553631038, 0.052885744),
        # V <- vcov(update(m, family = quasibinomial)), and pt with 48 degrees of freedom
        ({"cov_type": "quasi"}, 0.550917306, 0.057597711),
    ],
)
def test_interaction_contrast_matches_r(options, std_err, p_value):
    frame = fit_and_summarize("C(period) * size", **options).estimate_contrast(
        pd.DataFrame({"period": [2], "size": [20]}), pd.DataFrame({"period": [1], "size": [10]})
    )
    quantile = (stats.t(48) if options.get("cov_type") == "quasi" else stats.norm).ppf(0.975)
    expected = [*0.342409414 * np.exp(quantile * std_err * np.array([0, -1, 1])), std_err, p_value]
    assert_allclose(frame[NUMERIC_COLUMNS], [expected], 1e-4)


@pytest.mark.parametrize("options", [{}, {"weight_type": "sampling"}, {"cov_type": "HC3"}])
@pytest.mark.parametrize(
    ("y", "estimator_type"),
    [(Y, LogisticRegression), (LEVELS, LogisticRegression), (LEVELS, TorchOrdinalClassifier)],
)
def test_unit_contrast_matches_table(y, estimator_type, options):
    summary = summarize(fit_pipeline("age + diet", y, estimator_type), X, y, **options)
    frame = summary.estimate_contrast(REFERENCE.assign(diet="b"), REFERENCE)
    table = summary.to_frame()
    expected = table[table.index.get_level_values("term") == "diet[b]"]
    assert_allclose(frame[NUMERIC_COLUMNS], expected[NUMERIC_COLUMNS])


@pytest.mark.parametrize(("y", "reference"), [(Y, 0), (Y, 1), (LEVELS, 1)])
def test_spline_contrast_matches_predicted_odds(y, reference):
    model = fit_pipeline("bs(age, df=4) + diet", y)
    summary = summarize(model, X, y, reference=model.classes_[reference])
    frame = summary.estimate_contrast(ROWS, REFERENCE)
    ratios = model.predict_proba(ROWS) / model.predict_proba(REFERENCE)
    expected = np.delete(ratios / ratios[:, [reference]], reference, axis=1)
    assert_allclose(frame["odds_ratio"], expected.ravel())
    difference = np.asarray(model[0].transform(ROWS) - model[0].transform(REFERENCE))
    contrasts = np.vstack([np.kron(np.eye(expected.shape[1]), [0, *row]) for row in difference])
    variances = np.diag(contrasts @ summary.cov_params().to_numpy() @ contrasts.T)
    assert_allclose(frame["std_err"], np.sqrt(variances))
    multinomial_index = [(row, label) for row in ROWS.index for label in (0, 2)]
    assert list(frame.index) == (list(ROWS.index) if y is Y else multinomial_index)


def test_ordinal_contrast_matches_cumulative_odds():
    model = fit_pipeline("age * diet", LEVELS, TorchOrdinalClassifier)
    frame = summarize(model, X, LEVELS).estimate_contrast(REFERENCE, ROWS)
    expected = logit(model.predict_proba(REFERENCE)[:, 2]) - logit(model.predict_proba(ROWS)[:, 2])
    assert_allclose(np.log(frame["odds_ratio"]), expected)
    assert list(frame.index) == list(ROWS.index)


def test_collinear_contrast_is_nan_unless_estimable():
    data = X.assign(months=12 * X["age"])
    rows = pd.DataFrame({"age": [60, 60], "months": [720, 600]})
    summary = summarize(fit_pipeline("age + months", data=data), data, Y)
    frame = summary.estimate_contrast(rows, REFERENCE.assign(months=600))
    expected = summarize(fit_pipeline("age"), X, Y).estimate_contrast(ROWS[:1], REFERENCE)
    assert_allclose(frame[NUMERIC_COLUMNS][:1], expected[NUMERIC_COLUMNS], 1e-2)
    assert frame.loc[1, NUMERIC_COLUMNS].isna().all()
    assert "not identified" in frame.loc[1, "note"]


def test_empty_interaction_cell_is_nan():
    data = X.assign(is_old=(X["age"] > 50) & (X["diet"] != "c"))
    summary = summarize(fit_pipeline("diet * is_old", data=data), data, Y)
    frame = summary.estimate_contrast(ROWS.assign(is_old=True), ROWS.assign(is_old=False))
    assert frame[NUMERIC_COLUMNS].isna().sum(axis=1).tolist() == [0, 5]


def test_separated_contrast_is_nan():
    y = Y | (X["diet"] == "c")
    with pytest.warns(SeparationWarning):
        model = fit_pipeline("age + diet", y)
    frame = summarize(model, X, y).estimate_contrast(ROWS, REFERENCE)
    assert frame[NUMERIC_COLUMNS].isna().sum(axis=1).tolist() == [0, 5]


@pytest.mark.parametrize("lower", [-np.inf, 0.01])
def test_bounded_contrast_has_no_std_err(lower):
    model = fit_pipeline("age + diet", bounds=({"age": lower}, {"age": 0.01}))
    frame = summarize(model, X, Y).estimate_contrast(REFERENCE.assign(age=60), REFERENCE)
    assert_allclose(frame[NUMERIC_COLUMNS], [[np.exp(0.1), *[np.nan] * 4]])


def test_equal_rows_have_unit_odds_ratio():
    frame = summarize(fit_pipeline("age"), X, Y).estimate_contrast(REFERENCE, REFERENCE)
    assert_allclose(frame[NUMERIC_COLUMNS], [[1, 1, 1, 0, np.nan]])


def test_penalized_contrast_accepts_sparse_rows_and_has_no_p_value():
    features = RNG.normal(size=(400, 2))
    summary = summarize(LogisticRegression().fit(features, Y), features, Y)
    frame = summary.estimate_contrast(sparse.eye_array(2, format="csr"), np.zeros((1, 2)))
    assert_allclose(frame[NUMERIC_COLUMNS], summary.to_frame()[NUMERIC_COLUMNS][1:])
    assert frame["p_value"].isna().all()


def test_profile_summary_labels_contrast_as_wald():
    summary = summarize(fit_pipeline("age"), X, Y, ci="profile")
    assert "Wald" in summary.estimate_contrast(ROWS, REFERENCE).attrs["notes"][0]
    assert "Wald" not in summary.notes[0]


def test_invalid_contrast_raises():
    with pytest.raises(ValueError, match="rows has 2 rows and reference_rows has 400"):
        summarize(fit_pipeline("age"), X, Y).estimate_contrast(ROWS, X)
    with pytest.raises(ValueError, match="ci='wald'"):
        summarize(fit_pipeline("age", firth=True), X, Y).estimate_contrast(ROWS, REFERENCE)
