import sys

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn.datasets import load_iris, make_classification
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
)
from skorch.callbacks import EpochScoring

from skl_torch_logreg import Formula, TorchLogisticClassifier, TorchLogisticClassifierCV, summarize
from skl_torch_logreg.plot import (
    HistoryDisplay,
    OddsRatioDisplay,
    RegularizationPathDisplay,
    SigmoidDisplay,
)

matplotlib.use("Agg")

X, y = make_classification(200, 5, n_redundant=0, flip_y=0.2, shuffle=False, random_state=0)
IRIS = load_iris(return_X_y=True)
# Unpenalised, the slope is ln 9 with a standard error of 1.632993, and the intercept is -ln 3.
BINARY_X = np.repeat([[0.0], [1.0]], 4, axis=0)
BINARY_Y = np.array([0, 0, 0, 1, 0, 1, 1, 1])
INVALID_MATHTEXT = r"$\nothing_{$"  # raises if it is parsed as mathtext


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_legend_labels(ax):
    return [text.get_text().strip() for text in ax.get_legend().get_texts()]


def get_row_labels(display):
    return [label.get_text() for label in display.ax_.get_yticklabels()]


def test_missing_matplotlib_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"skl-torch-logreg\[plot\]"):
        HistoryDisplay([{"epoch": 1, "train_loss": 1.0}]).plot()


@pytest.mark.parametrize(("parse_math", "expected"), [(True, r"\$5 to \$9"), (False, "$5 to $9")])
def test_dollar_signs_are_escaped_only_if_mathtext_is_enabled(parse_math, expected):
    with matplotlib.rc_context({"text.parse_math": parse_math}):
        display = HistoryDisplay([{"epoch": 1, "train_loss": 1.0}]).plot(name="$5 to $9")
    assert get_legend_labels(display.ax_) == [f"training loss ({expected})"]


class TestHistory:
    @pytest.mark.parametrize("solver", ["auto", "adam"])
    def test_lines_match_the_history(self, solver):
        model = TorchLogisticClassifier(solver=solver, validation_fraction=0.2, random_state=0)
        display = HistoryDisplay.from_estimator(make_pipeline(StandardScaler(), model).fit(X, y))
        assert list(display.lines_) == ["train_loss", "valid_loss", "valid_acc"]
        for key, line in display.lines_.items():
            assert_array_equal(
                line.get_data(), [model.history_[:, "epoch"], model.history_[:, key]]
            )
        assert display.lines_["valid_acc"].axes is display.accuracy_ax_
        assert [ax.get_xlabel() for ax in display.figure_.axes] == ["", "Epoch"]

    def test_training_accuracy_from_a_callback(self):
        scoring = EpochScoring("accuracy", on_train=True, name="train_acc")
        model = TorchLogisticClassifier(callbacks=[scoring]).fit(X, y)
        line = HistoryDisplay.from_estimator(model).lines_["train_acc"]
        assert line.get_ydata()[-1] == model.score(X, y)

    def test_fits_without_validation_are_plotted_on_the_same_axes(self):
        _, ax = plt.subplots()
        for name in ("first", INVALID_MATHTEXT):
            model = TorchLogisticClassifier().fit(X, y)
            display = HistoryDisplay.from_estimator(model, ax=ax, name=name)
        display.figure_.canvas.draw()
        assert display.figure_.axes == [ax]
        assert get_legend_labels(ax)[0] == "training loss (first)"
        assert len({line.get_color() for line in ax.lines}) == 2

    def test_explicit_axes(self):
        history = [{"epoch": 1, "train_loss": 0.5, "train_acc": 0.8}]
        _, (left_ax, right_ax, single_ax) = plt.subplots(1, 3)
        assert HistoryDisplay(history).plot(left_ax, accuracy_ax=right_ax).accuracy_ax_ is right_ax
        twin_ax = HistoryDisplay(history).plot(single_ax).accuracy_ax_
        assert twin_ax.get_shared_x_axes().joined(twin_ax, single_ax)
        assert get_legend_labels(single_ax) == ["training loss", "training accuracy"]
        with pytest.raises(ValueError, match="accuracy_ax was given, but ax is None"):
            HistoryDisplay(history).plot(accuracy_ax=right_ax)

    def test_invalid_input_raises(self):
        with pytest.raises(NotFittedError):
            HistoryDisplay.from_estimator(TorchLogisticClassifier())
        with pytest.raises(ValueError, match="GaussianNB has no history_"):
            HistoryDisplay.from_estimator(GaussianNB().fit(X, y))
        with pytest.raises(ValueError, match="no losses"):
            HistoryDisplay([]).plot()


class TestSigmoid:
    @pytest.mark.parametrize("convert", [np.ndarray.tolist, pl.DataFrame, torch.tensor, np.float32])
    def test_curve_uses_the_units_of_the_feature(self, convert):
        X = convert(BINARY_X * 10 + 2000)
        model = make_pipeline(StandardScaler(), TorchLogisticClassifier(C=np.inf)).fit(X, BINARY_Y)
        display = SigmoidDisplay.from_estimator(model, X, BINARY_Y)
        grid, curve = display.line_.get_data()
        assert_allclose(curve, expit(np.log(9) * (grid - 2005) / 10), atol=1e-3)
        assert_allclose(display.boundary_line_.get_xdata(), 2005)
        assert_array_equal(display.false_positives_.get_offsets(), [[2010, 0]])
        assert_array_equal(display.false_negatives_.get_offsets(), [[2000, 1]])
        assert len(display.correct_.get_offsets()) == 6

    @pytest.mark.parametrize("pos_label", [None, "ill", "well"])
    @pytest.mark.parametrize(
        "wrap_model",
        [
            lambda model: GridSearchCV(model, {"C": [1]}, cv=2),
            lambda model: FixedThresholdClassifier(model),
            lambda model: FixedThresholdClassifier(model, threshold=0.3, pos_label="ill"),
            lambda model: make_pipeline(
                StandardScaler(),
                FixedThresholdClassifier(model, threshold=-1, response_method="decision_function"),
            ),
            lambda model: TunedThresholdClassifierCV(
                make_pipeline(StandardScaler(), model),
                scoring=make_scorer(f1_score, pos_label="ill"),
                thresholds=[0.2, 0.3],
                cv=2,
            ),
        ],
    )
    def test_plotted_threshold_matches_the_predictions(self, wrap_model, pos_label):
        labels = np.array(["well", "ill"])[y]
        model = wrap_model(TorchLogisticClassifier()).fit(X, labels)
        display = SigmoidDisplay.from_estimator(model, X, labels, pos_label=pos_label)
        assert pos_label in (None, display.pos_label)
        is_predicted_positive = model.predict(X) == display.pos_label
        is_positive = labels == display.pos_label
        assert_array_equal(display.x > display.boundary_line_.get_xdata()[0], is_predicted_positive)
        assert_array_equal(
            expit(display.x) > display.threshold_line_.get_ydata()[0], is_predicted_positive
        )
        assert (
            f"false negatives ({np.count_nonzero(is_positive & ~is_predicted_positive)})"
            in get_legend_labels(display.ax_)
        )
        assert (
            f"false positives ({np.count_nonzero(~is_positive & is_predicted_positive)})"
            in get_legend_labels(display.ax_)
        )

    def test_unreachable_threshold_has_no_boundary_line(self):
        fitted = FrozenEstimator(TorchLogisticClassifier().fit(BINARY_X, BINARY_Y))
        model = FixedThresholdClassifier(fitted, threshold=1.0)
        display = SigmoidDisplay.from_estimator(model, csr_array(BINARY_X), BINARY_Y)
        assert display.boundary_line_ is None
        assert_array_equal(display.false_negatives_.get_offsets()[:, 0], [0, 1, 1, 1])

    def test_zero_coefficient_gives_a_constant_curve(self):
        model = TorchLogisticClassifier(C=1e-3, l1_ratio=1).fit(BINARY_X[1:], BINARY_Y[1:])
        display = SigmoidDisplay.from_estimator(model, BINARY_X, BINARY_Y)
        assert_allclose(display.line_.get_ydata(), 4 / 7, rtol=1e-3)
        assert display.boundary_line_ is None

    @pytest.mark.parametrize(
        ("step", "X"),
        [
            (PolynomialFeatures(), np.arange(8.0)[:, None] ** 2),
            (SimpleImputer(), np.where(BINARY_X, 1, np.nan)),
            (OneHotEncoder(), pd.DataFrame({"word": list("aaaabbbb")})),
            (CountVectorizer(), ["a dull film"] * 4 + ["a fine film"] * 4),
        ],
    )
    def test_x_axis_is_the_logit_if_it_is_nonlinear_in_the_feature(self, step, X):
        model = make_pipeline(step, TorchLogisticClassifier()).fit(X, BINARY_Y)
        display = SigmoidDisplay.from_estimator(model, X, BINARY_Y)
        assert display.ax_.get_xlabel() == "Decision score"
        assert_allclose(display.x, model.decision_function(X))

    def test_names_are_not_parsed_as_mathtext(self):
        frame = pd.DataFrame(BINARY_X, columns=[INVALID_MATHTEXT])
        labels = np.array(["!", INVALID_MATHTEXT])[BINARY_Y]
        model = TorchLogisticClassifier().fit(frame, labels)
        display = SigmoidDisplay.from_estimator(model, frame, labels)
        display.figure_.canvas.draw()
        assert display.ax_.get_xlabel() == r"\$\nothing_{\$"

    def test_invalid_input_raises(self):
        model = TorchLogisticClassifier().fit(X, y)
        for arguments, options, message in [
            ((TorchLogisticClassifier(), X, y), {}, "not fitted"),
            ((TorchLogisticClassifier().fit(*IRIS), *IRIS), {}, "has 3 classes"),
            ((GaussianNB().fit(X, y), X, y), {}, "not a logistic model"),
            ((model, X, y + 1), {}, "y has labels that are not in"),
            ((model, X, y[1:]), {}, "inconsistent numbers"),
            ((model, X, y), {"pos_label": 2}, "pos_label=2"),
        ]:
            with pytest.raises(ValueError, match=message):
                SigmoidDisplay.from_estimator(*arguments, **options)


class TestRegularizationPath:
    @pytest.mark.parametrize("fit_intercept", [True, False])
    def test_lines_match_separate_fits(self, fit_intercept):
        row_indices = np.arange(len(y))
        Cs = [1.0, 0.001, 0.05]
        options = {"fit_intercept": fit_intercept, "tol": 1e-6}
        model = TorchLogisticClassifierCV(
            Cs=Cs, l1_ratios=[0, 1], cv=[(row_indices, row_indices)], scoring="accuracy", **options
        )
        display = RegularizationPathDisplay.from_estimator(model.fit(X, y), l1_ratio=1, n_named=1)
        fitted_models = [
            TorchLogisticClassifier(C=C, l1_ratio=1, **options).fit(X, y) for C in sorted(Cs)
        ]
        coefs = np.vstack([fitted.coef_ for fitted in fitted_models])
        largest_index = np.abs(coefs[-1]).argmax()
        assert get_legend_labels(display.ax_) == [f"x{largest_index}"]
        assert_allclose(
            display.lines_[0].get_data(), [sorted(Cs), coefs[:, largest_index]], atol=1e-4
        )
        assert len(display.other_lines_.get_segments()) == np.count_nonzero(coefs.any(axis=0)) - 1
        assert_allclose(
            display.score_line_.get_ydata(), [fitted.score(X, y) for fitted in fitted_models]
        )

    def test_standard_error_band_selected_cs_and_nonzero_counts(self):
        options = {"Cs": np.geomspace(0.005, 5, 8), "l1_ratios": [1]}
        best_score_model = TorchLogisticClassifierCV(**options).fit(X, y)
        model = TorchLogisticClassifierCV(**options, refit="1se").fit(X, y)
        display = RegularizationPathDisplay.from_estimator(model)
        display.figure_.canvas.draw()
        assert [line.get_xdata()[0] for line in display.score_ax_.lines[1:]] == [
            best_score_model.C_,
            model.C_,
        ]
        counts = [int(label.get_text()) for label in display.count_ax_.get_xticklabels()]
        assert counts == np.count_nonzero(model.coef_path_[0, :, 0], axis=1).tolist()
        upper_bounds = model.scores_.mean(0) + model.scores_.std(0, ddof=1) / 5**0.5
        band_vertices = display.score_ax_.collections[0].get_paths()[0].vertices
        assert band_vertices[:, 1].max() == pytest.approx(upper_bounds.max())

    def test_pipeline_feature_names_are_used_and_escaped(self):
        frame = pd.DataFrame(X[:, :2], columns=["_id", INVALID_MATHTEXT])
        model = make_pipeline(StandardScaler(), TorchLogisticClassifierCV(Cs=3)).fit(frame, y)
        display = RegularizationPathDisplay.from_estimator(model)
        display.figure_.canvas.draw()
        assert set(get_legend_labels(display.ax_)) == {"_id", r"\$\nothing_{\$"}
        assert f"best C = {model[-1].C_:.3g}" in get_legend_labels(display.score_ax_)

    def test_step_without_feature_names_and_infinite_c(self):
        model = make_pipeline(FunctionTransformer(), TorchLogisticClassifierCV(Cs=[1, np.inf]))
        display = RegularizationPathDisplay.from_estimator(model.fit(X, y))
        display.figure_.canvas.draw()
        assert set(get_legend_labels(display.ax_)) == {"x0", "x1", "x2", "x3", "x4"}
        assert_array_equal(display.score_line_.get_xdata(), [1])

    def test_multiclass_coefficients(self):
        model = TorchLogisticClassifierCV(Cs=3, cv=2).fit(*IRIS)
        paths = model.coef_path_[0]
        display = RegularizationPathDisplay.from_estimator(model, class_label=2)
        assert_allclose(display.coefs, paths[:, 2])
        display = RegularizationPathDisplay.from_estimator(model)
        assert_allclose(display.coefs**2, (paths**2).sum(axis=1))

    @pytest.mark.parametrize(
        "options",
        [{"l1_ratio": 0.3}, {"class_label": 7}, {"feature_names": ["a"]}, {"n_named": -1}],
    )
    def test_error_names_the_invalid_option(self, options):
        model = TorchLogisticClassifierCV(Cs=2, cv=2).fit(X, y)
        with pytest.raises(ValueError, match=next(iter(options))):
            RegularizationPathDisplay.from_estimator(model, **options)

    def test_model_without_a_path_raises(self):
        with pytest.raises(ValueError, match="Pass a TorchLogisticClassifierCV"):
            RegularizationPathDisplay.from_estimator(TorchLogisticClassifier().fit(X, y))


def fit_and_summarize(X, y, C=np.inf, **options):
    return summarize(TorchLogisticClassifier(C=C).fit(X, y), X, y, **options)


class TestOddsRatio:
    def test_known_odds_ratio_and_interval(self):
        summary = fit_and_summarize(
            pd.DataFrame(BINARY_X, columns=[INVALID_MATHTEXT]), BINARY_Y, alpha=0.1
        )
        display = OddsRatioDisplay.from_summary(summary)
        display.figure_.canvas.draw()
        assert get_row_labels(display) == [r"\$\nothing_{\$"]
        assert_allclose(display.points_.get_xdata(), [9], rtol=1e-3)
        bounds = 9 * np.exp(np.array([-1, 1]) * 1.644854 * 1.632993)
        assert_allclose(display.intervals_.get_segments()[0][:, 0], bounds, rtol=1e-3)
        assert "90% confidence interval" in display.ax_.get_xlabel()

    @pytest.mark.parametrize(
        ("encoder", "expected_labels"),
        [
            (Formula("dose", reference={"dose": "low"}), ["dose[low]", "dose[top]"]),
            (OneHotEncoder(drop="first"), ["dose_low", "dose_top"]),
        ],
    )
    def test_tick_labels_show_estimates_and_reference_levels(self, encoder, expected_labels):
        frame = pd.DataFrame({"dose": np.where(BINARY_X[:, 0], "top", "low")})
        model = make_pipeline(encoder, TorchLogisticClassifier(C=np.inf)).fit(frame, BINARY_Y)
        display = OddsRatioDisplay.from_summary(summarize(model, frame, BINARY_Y), terms=["dose"])
        estimate_labels = [label.get_text() for label in display.numbers_.get_yticklabels()]
        assert get_row_labels(display) == expected_labels
        assert estimate_labels == ["reference", "9.00 (0.37 to 220.93)"]

    def test_unidentified_terms_have_no_marker(self):
        display = OddsRatioDisplay.from_summary(fit_and_summarize(X[:, [0, 1, 1]], y))
        assert_array_equal(display.points_.get_ydata(), [0])
        assert [text.get_text() for text in display.ax_.texts[:-1]] == ["no interval"] * 2
        assert "Not identified: x1, x2" in display.notes_.get_text()

    def test_overflowing_odds_ratio_is_annotated(self):
        display = OddsRatioDisplay.from_summary(fit_and_summarize(BINARY_X * 1e-4, BINARY_Y))
        display.figure_.canvas.draw()
        assert [text.get_text() for text in display.ax_.texts[:-1]] == ["off the scale"]

    def test_title_names_the_modelled_class_as_literal_text(self):
        labels = pd.Categorical.from_codes(BINARY_Y, ["control", INVALID_MATHTEXT])
        display = OddsRatioDisplay.from_summary(fit_and_summarize(BINARY_X, labels))
        display.figure_.canvas.draw()
        assert r"log-odds of class \$\nothing_{\$" in display.ax_.get_title()
        assert_allclose(display.points_.get_xdata(), [9], rtol=1e-3)

    def test_interval_name_is_not_parsed_as_mathtext(self):
        display = OddsRatioDisplay(
            names=["x"],
            odds_ratios=np.array([1.0]),
            lower=np.array([0.5]),
            upper=np.array([2.0]),
            interval_name=INVALID_MATHTEXT,
        ).plot()
        display.figure_.canvas.draw()
        assert display.ax_.get_xlabel() == r"Odds ratio, with its \$\nothing_{\$"

    def test_selected_terms_of_a_penalised_multinomial_model(self):
        summary = fit_and_summarize(pd.DataFrame(IRIS[0], columns=list("abcd")), IRIS[1], C=1)
        display = OddsRatioDisplay.from_summary(summary, terms=["c", "a"])
        assert get_row_labels(display) == ["1: c", "2: c", "1: a", "2: a"]
        expected = summary.to_frame()["odds_ratio"].iloc[[3, 8, 1, 6]]
        assert_allclose(display.points_.get_xdata(), expected)
        assert "95% posterior interval" in display.ax_.get_xlabel()

    @pytest.mark.parametrize("terms", [["intercept"], [], ["x0"] * 201])
    def test_invalid_terms_raise(self, terms):
        with pytest.raises(ValueError, match="terms"):
            OddsRatioDisplay.from_summary(fit_and_summarize(X, y), terms=terms)
