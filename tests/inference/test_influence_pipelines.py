"""`compute_influence` with categorical labels, rare levels and steps that learn from y."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

from skl_torch_logreg import Formula, TorchLogisticClassifier, compute_influence, summarize

RNG = np.random.default_rng(0)
X = pd.DataFrame({"site": RNG.choice(list("bcd"), 200), "dose": RNG.normal(size=200)})
LATENT = 2 * X["dose"] + (X["site"] == "c") + RNG.logistic(size=200)
Y = (LATENT > 0).astype(int)
LEAVE_ONE_OUT_COLUMNS = ["cooks_distance", "loo_log_loss"]


@pytest.mark.parametrize("reference", [None, "bad"])
def test_residuals_describe_the_class_of_the_summary(reference):
    y = pd.Categorical.from_codes(Y, ["good", "bad"])
    model = make_pipeline(Formula("site + dose"), TorchLogisticClassifier(alpha=0)).fit(X, y)
    summary = summarize(model, X, y, reference=reference)
    influence = compute_influence(model, X, y, reference=reference)
    p = summary.predict_interval(X)["probability"]
    expected = ((y == summary.modelled_class) - p) / np.sqrt(p * (1 - p))
    assert_allclose(influence["pearson_residual"], expected, rtol=1e-6)
    assert_allclose(np.sign(influence["deviance_residual"]), np.sign(expected))
    assert influence.attrs["modelled_class"] == summary.modelled_class


@pytest.mark.filterwarnings("ignore::skl_torch_logreg.SeparationWarning")
@pytest.mark.parametrize("level", ["a", "z"], ids=["reference", "indicator"])
@pytest.mark.parametrize(
    ("params", "class_count", "is_sparse"),
    [
        ({"alpha": 0}, 2, False),
        ({"alpha": 0}, 3, True),
        ({"penalty_factor": {"site": 0}}, 2, True),
    ],
)
def test_a_row_alone_in_an_unpenalized_level_gets_nan(level, params, class_count, is_sparse):
    frame = X.assign(site=X["site"].mask(X.index == 5, level))
    y = pd.qcut(LATENT, class_count, labels=False)
    formula = Formula("site + dose", sparse=is_sparse)
    model = make_pipeline(formula, TorchLogisticClassifier(**params)).fit(frame, y)
    influence = compute_influence(model, frame, y)
    assert influence.loc[5, LEAVE_ONE_OUT_COLUMNS].isna().all()
    assert influence.isna().sum(axis=None) == 2


@pytest.mark.parametrize(
    ("row", "alpha"), [({"site": "z"}, 1.0), ({"dose": 1e7}, 0.0)], ids=["ridge", "outlier"]
)
def test_a_row_that_the_others_determine_gets_the_loss_of_a_refit(row, alpha):
    frame = pd.concat([X[:1].assign(**row), X[1:]])
    y = Y.mask(Y.index == 0, 0)
    features = Formula("site + dose").fit_transform(frame)
    model = TorchLogisticClassifier(alpha=alpha).fit(features, y)
    expected = np.logaddexp(
        0, clone(model).fit(features[1:], y[1:]).decision_function(features[:1])
    )
    assert_allclose(compute_influence(model, features, y)["loo_log_loss"][:1], expected, rtol=0.03)


@pytest.mark.parametrize(
    "steps",
    [
        [Formula("site + dose"), SelectKBest(k=2)],
        [
            make_column_transformer(
                (TargetEncoder(cv=KFold(4)), ["site"]), remainder="passthrough"
            ),
            StandardScaler(),
        ],
    ],
)
def test_a_supervised_step_is_held_fixed(steps):
    model = make_pipeline(*steps, TorchLogisticClassifier()).fit(X, Y)
    features = clone(model[:-1]).fit_transform(X, Y)
    assert_frame_equal(compute_influence(model, X, Y), compute_influence(model[-1], features, Y))
    with pytest.raises(ValueError, match="not fitted to this data"):
        compute_influence(model, X, 1 - Y)


def test_unseeded_target_encoding_does_not_hide_a_flipped_label():
    frame = X.assign(site=np.arange(200) // 2)  # `transform` would leak half of each label
    flipped_index = X["dose"].idxmax()
    y = Y.mask(Y.index == flipped_index, 0)
    encoder = make_column_transformer((TargetEncoder(), ["site"]), remainder="passthrough")
    model = make_pipeline(encoder, TorchLogisticClassifier()).fit(frame, y)
    probabilities = model.predict_proba(frame)
    influence = compute_influence(model, frame, y)
    assert influence["loo_log_loss"].idxmax() == flipped_index
    baseline = compute_influence(TorchLogisticClassifier().fit(X[["dose"]], y), X[["dose"]], y)
    assert_allclose(influence["loo_log_loss"].mean(), baseline["loo_log_loss"].mean(), rtol=0.1)
    assert_frame_equal(compute_influence(model, frame, y), influence)
    assert_allclose(model.predict_proba(frame), probabilities)
