"""Grouped counts, against R on lme4's cbpp: 56 herd-periods of bovine pleuropneumonia.

In the R calls, `period` is a factor and
m <- glm(cbind(incidence, size - incidence) ~ period, quasibinomial, cbpp, epsilon = 1e-13)
"""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from r.cbpp import CBPP, fit_and_summarize
from scipy import stats

from skl_torch_logreg import LogisticRegression, SeparationWarning, summarize


def test_quasi_table_matches_r():
    summary = fit_and_summarize("C(period)", cov_type="quasi")
    frame = summary.to_frame()
    # summary(m)
    assert_allclose([summary.dispersion, summary.residual_df], [2.19015135, 52], 1e-5)
    assert_allclose(frame["std_err"], [0.214469074, 0.431347842, 0.463038233, 0.611288857], 1e-5)
    assert_allclose(frame["p_value"], [2.60251e-7, 8.992002e-3, 6.955567e-3, 5.227345e-3], 1e-4)
    assert_allclose(frame["ci_high"] - frame["coef"], stats.t.ppf(0.975, 52) * frame["std_err"])
    assert np.isnan([summary.aic, summary.bic, summary.log_likelihood]).all()
    # drop1(m, test = "F")
    assert_allclose([summary.lr_statistic / 3, summary.lr_p_value], [6.18518493, 0.001125642], 1e-5)
    # b <- coef(m)[2:4]; w <- b %*% solve(vcov(m)[2:4, 2:4], b); pf(w / 3, 3, 52, lower = FALSE)
    assert_allclose(summary.wald_test("period"), [17.301711394, 3, 0.0017538418], 1e-4)


def test_quasi_term_tests_and_lr_test_match_drop1():
    larger = pickle.loads(pickle.dumps(fit_and_summarize("C(period) + size", cov_type="quasi")))
    # drop1(update(m, . ~ . + size), test = "F")
    expected = [[3, 5.932806102, 0.00149647008], [1, 0.072458701, 0.78887603969]]
    assert_allclose(larger.term_tests()[["df", "f_statistic", "p_value"]], expected, 1e-4)
    for cov_type in ("quasi", "nonrobust"):
        smaller = fit_and_summarize("C(period)", cov_type=cov_type)
        assert_allclose(larger.lr_test(smaller), [0.072458701, 1, 0.78887603969], 1e-4)
    with pytest.raises(ValueError, match="dispersion from the larger model"):
        fit_and_summarize("C(period) + size").lr_test(fit_and_summarize("size", cov_type="quasi"))


def test_binomial_table_reports_overdispersion():
    summary = fit_and_summarize("C(period)")
    # drop1(update(m, family = binomial), test = "Chisq")
    assert_allclose(summary.lr_p_value, 7.51280936e-09, 1e-4)
    for text in (str(summary), summary._repr_html_(), summary.to_latex()):
        assert "Residual df: 52   Dispersion: 2.1902" in text
        assert "overdispersed" in text
    assert "z" in str(summary).splitlines()[2].split()


def test_quasi_table_prints_t_and_f():
    text = str(fit_and_summarize("C(period)", cov_type="quasi"))
    assert "t" in text.splitlines()[2].split()
    assert "F test: 6.19 on 3 and 52 df, p-value 0.0011" in text
    assert "nan" not in text and "overdispersed" not in text


def test_rows_without_trials_are_not_counted():
    data = pd.concat([CBPP, CBPP.head(5).assign(size=0)])
    summary = fit_and_summarize("C(period)", data=data, cov_type="quasi")
    assert_allclose([summary.dispersion, summary.residual_df], [2.19015135, 52], 1e-5)


def test_collinear_terms_count_by_rank():
    summary = fit_and_summarize("C(period) + size + I(2 * size)", cov_type="quasi")
    assert summary.residual_df == 51
    assert_allclose(summary.term_tests()["f_statistic"], [5.932806102, np.nan, np.nan], 1e-4)


def test_separated_term_has_no_f_test():
    data = CBPP.assign(proportion=CBPP["proportion"].mask(CBPP["period"] == 4, 0.0))
    with pytest.warns(SeparationWarning):
        summary = fit_and_summarize("C(period) + size", data=data, cov_type="quasi")
    # cbpp$incidence[cbpp$period == 4] <- 0; m <- update(m, . ~ . + size)
    assert_allclose(summary.dispersion, 2.00565561, 1e-5)  # summary(m)
    # drop1(m, test = "F")
    assert_allclose(summary.term_tests()["f_statistic"], [np.nan, 0.164757022], 1e-4)


def test_multinomial_dispersion_matches_pearson_statistic():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2))
    counts = rng.integers(1, 20, (30, 3))
    trials = counts.sum(axis=1)
    y = counts / trials[:, None]
    model = LogisticRegression(alpha=0, target_type="proportions").fit(X, y, trials)
    expected_counts = trials[:, None] * model.predict_proba(X)
    expected = stats.chisquare(counts.ravel(), expected_counts.ravel()).statistic / 54
    nonrobust = summarize(model, X, y, sample_weight=trials)
    quasi = summarize(model, X, y, sample_weight=trials, cov_type="quasi")
    assert_allclose([quasi.dispersion, quasi.residual_df], [expected, 54])
    assert_allclose(quasi.std_err, nonrobust.std_err * np.sqrt(expected))


def test_labels_have_no_dispersion():
    X = CBPP[["size"]]
    y = CBPP["incidence"] > 1
    model = LogisticRegression(alpha=0).fit(X, y)
    summary = summarize(model, X, y)
    assert np.isnan(summary.dispersion) and "Dispersion" not in str(summary)
    with pytest.raises(ValueError, match="needs grouped counts"):
        summarize(model, X, y, cov_type="quasi")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"alpha": 1}}, "alpha=0"),
        ({"params": {"firth": True}}, "firth=False"),
        ({"params": {"class_weight": "balanced"}}, "class_weight=None"),
        ({"weight_type": "sampling"}, "sampling weights"),
        ({"ci": "profile"}, "ci='wald'"),
        ({"groups": CBPP["herd"]}, "require each other"),
        ({"data": CBPP.iloc[7:11].assign(proportion=[0.1, 0.2, 0.3, 0.4])}, "0 residual degrees"),
    ],
)
def test_unsupported_quasi_fit_raises(options, message):
    with pytest.raises(ValueError, match=message):
        fit_and_summarize("C(period)", cov_type="quasi", **options)
