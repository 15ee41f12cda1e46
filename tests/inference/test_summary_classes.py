"""The order of the outcome's categories, and the labels and notes of every output."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from test_summary import fit_unpenalized, simulate_data

from skl_torch_logreg import TorchOrdinalClassifier, summarize

# table(smoke, low) of MASS's birthwt
COUNTS = [86, 29, 44, 30]
SMOKE = pd.DataFrame({"smoke": np.repeat([0, 0, 1, 1], COUNTS)})
CATEGORIES = ["control", "case"]
LABELS = np.repeat(CATEGORIES * 2, COUNTS)
LOW = pd.Series(pd.Categorical(LABELS, CATEGORIES))


def compute_frames(summary, X):
    return [summary.to_frame(), summary.marginal_effects(X), summary.predict_interval(X)]


@pytest.mark.parametrize(
    ("y", "reference"),
    [
        (LOW, None),
        (LOW.array, None),
        (LOW.cat.as_ordered(), None),
        (LOW.cat.set_categories(["unused", *CATEGORIES]), None),
        (pl.Series(LABELS, dtype=pl.Enum(CATEGORIES)), None),
        (LABELS, "control"),
    ],
)
def test_the_first_category_is_the_reference(y, reference):
    model = fit_unpenalized(SMOKE, y)
    summary = summarize(model, SMOKE, y, reference=reference)
    # glm(low ~ smoke, binomial, birthwt)
    assert_allclose(summary.coef, [-1.0870515, 0.7040592], rtol=1e-5)
    assert_allclose(summary.std_err, [0.2147, 0.3196], atol=1e-4)
    assert summary.to_frame().loc["smoke", "odds_ratio"] == pytest.approx(2.02, abs=0.005)
    assert (summary.modelled_class, summary.reference) == ("case", "control")
    assert model.classes_.tolist() == ["case", "control"]
    assert "opposite signs" in summary.notes[1]


def test_reference_overrides_the_categories():
    summary = summarize(fit_unpenalized(SMOKE, LOW), SMOKE, LOW, reference="case")
    assert summary.modelled_class == "control"
    assert_allclose(summary.coef[1], -0.7040592, rtol=1e-5)


@pytest.mark.parametrize(
    ("class_count", "params", "options"),
    [
        (2, {}, {"ci": "profile"}),
        (2, {"firth": True}, {}),
        (2, {"C": 1}, {}),
        (2, {}, {"cov_type": "HC3"}),
        (3, {}, {}),
        (3, {}, {"ci": "profile"}),
    ],
)
def test_categorical_y_matches_integer_codes(class_count, params, options):
    X, codes = simulate_data(class_count)
    y = pd.Categorical.from_codes(codes, ["z", "a", "m"])
    actual, expected = (
        summarize(fit_unpenalized(X, target, **params), X, target, **options)
        for target in (y, codes)
    )
    for pair in zip(compute_frames(actual, X), compute_frames(expected, X), strict=True):
        assert_allclose(*(frame.select_dtypes("number") for frame in pair), rtol=1e-4, atol=1e-6)
    assert actual.concordance == pytest.approx(expected.concordance)


def test_multinomial_classes_follow_the_categories():
    X, codes = simulate_data(3)
    y = pd.Categorical.from_codes(codes, ["z", "m", "a"])
    summary = summarize(fit_unpenalized(X, y), X, y)
    assert summary.to_frame().index.unique("class").tolist() == ["m", "a"]
    assert summary.predict_interval(X).index.unique("class").tolist() == ["z", "m", "a"]
    assert summary.to_frame().columns.name == "class vs z, 95% CI"
    assert (
        summary.lr_test(summarize(fit_unpenalized(X[:, :1], y), X[:, :1], y, reference="a")).df == 4
    )


def test_an_ordinal_summary_lists_its_levels_and_has_no_reference():
    X, y = simulate_data(3)
    model = fit_unpenalized(X, y, TorchOrdinalClassifier, order=[2, 1, 0])
    notes = summarize(model, X, y).proportional_odds_test().attrs["notes"]
    assert "From the lowest: 2, 1, 0." in notes[1]
    with pytest.raises(ValueError, match="this one is ordinal"):
        summarize(model, X, y, reference=0)


@pytest.mark.parametrize(("C", "interval_kind"), [(np.inf, "confidence"), (1, "posterior")])
def test_every_output_has_the_class_the_interval_kind_and_the_notes(C, interval_kind):
    summary = summarize(fit_unpenalized(SMOKE, LOW, C=C), SMOKE, LOW, alpha=0.1)
    frames = compute_frames(summary, SMOKE)
    for frame, outcome in zip(frames, ["case vs control", *["P(y = case)"] * 2], strict=True):
        assert f"{outcome}, 90% {'posterior' if C == 1 else 'CI'}" in repr(frame.iloc[:, :1])
    frames += [summary.cov_params()] + ([summary.term_tests()] if C == np.inf else [])
    for frame in frames:
        assert frame.attrs["notes"] == summary.notes
        assert frame.attrs["modelled_class"] == "case"
        assert frame.attrs["interval_kind"] == interval_kind
    for text in (repr(summary), summary._repr_html_(), summary.to_latex()):
        assert "log-odds of class case against class control" in text
        assert "describe class control" in text
    assert (r"Posterior SD & Odds ratio & 90\% posterior interval" in summary.to_latex()) == (
        C == 1
    )


def test_the_title_and_the_notes_are_escaped_in_latex():
    y = LOW.cat.rename_categories([r"\input{a}", "50% & $"])
    latex = summarize(fit_unpenalized(SMOKE, y), SMOKE, y).to_latex()
    assert r"50\% \& \$" in latex
    assert latex.count(r"\textbackslash{}input\{a\}") == 2
    assert r"\input" not in latex
