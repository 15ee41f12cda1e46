"""What both estimators of grouped rows share: input, scikit-learn's protocols, and summaries."""

import pickle
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from grouped_references import simulate_groups
from mock_gpu import install_mock_gpu
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from skl_torch_logreg import (
    Formula,
    TorchConditionalClassifier,
    TorchMixedEffectsClassifier,
    compute_influence,
    summarize,
)

X, Y = simulate_groups([3, 4, 9] * 20)
CONVERTERS = {
    "array": np.asarray,
    "lists": lambda X: X.to_numpy(object).tolist(),
    "sparse": lambda X: csr_array(X.to_numpy()),
    "tensor": lambda X: torch.tensor(X.to_numpy()),
    "polars": lambda X: pl.from_pandas(X.astype({"group": str})),
    "pyarrow": lambda X: pa.table(X.astype({"group": str})),
    "nullable": lambda X: X.convert_dtypes(),
    "category": lambda X: X.astype({"group": str}).astype({"group": "category"}),
    "dates": lambda X: X.assign(group=pd.to_datetime(X["group"], unit="D")),
    "tuples": lambda X: X.assign(group=[divmod(label, 7) for label in X["group"]]),
    "large integers": lambda X: X.assign(group=X["group"] + 2**60),
}


@pytest.fixture(params=[TorchConditionalClassifier, TorchMixedEffectsClassifier])
def estimator_type(request):
    return request.param


def get_term(estimator_type):
    return "strata(group)" if estimator_type is TorchConditionalClassifier else "(1 | group)"


def get_expected_failures(estimator):
    reason = "Each group of this check is separated, so the variance has no finite estimate."
    names = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
    return dict.fromkeys(names, reason) if hasattr(estimator, "quadrature_points") else {}


@pytest.mark.filterwarnings("ignore")  # the checks' first column is no grouping
@parametrize_with_checks(
    [TorchConditionalClassifier(0), TorchMixedEffectsClassifier([0], quadrature_points=1)],
    expected_failed_checks=get_expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("converter", CONVERTERS)
def test_container_label_type_and_row_order_do_not_matter(estimator_type, converter):
    expected = estimator_type(["group"]).fit(X[::-1], Y[::-1])
    converted = CONVERTERS[converter](X)
    model = estimator_type([-1]).fit(converted, Y)
    assert_allclose(model.predict_proba(converted), expected.predict_proba(X), atol=1e-6)
    actual_errors = summarize(model, converted, Y).std_err
    assert_allclose(actual_errors, summarize(expected, X, Y).std_err, 1e-4)


def test_raw_polynomial_gives_the_model_of_a_scaled_one(estimator_type):
    years = 2000 + 3 * X["x0"]
    raw = X.assign(x0=years, x1=X["x1"] * 1e-9, square=years**2, cube=years**3)
    scaled = X.assign(square=X["x0"] ** 2, cube=X["x0"] ** 3)
    model = estimator_type(["group"]).fit(raw, Y)
    expected = estimator_type(["group"]).fit(scaled, Y)
    assert_allclose(model.predict_proba(raw), expected.predict_proba(scaled), atol=1e-4)
    expected_z = summarize(expected, scaled, Y).to_frame().loc["cube", "z"]
    assert summarize(model, raw, Y).to_frame().loc["cube", "z"] == pytest.approx(expected_z, 1e-2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_collinear_columns_are_not_identified(estimator_type, dtype):
    table = X.assign(copy=X["x0"] * 0.3 + 1).astype(dtype)
    summary = summarize(estimator_type(["group"]).fit(table, Y), table, Y)
    expected = summarize(estimator_type(["group"]).fit(X, Y), X, Y)
    assert {"x0", "copy"} <= set(summary.unidentified)
    assert_allclose(summary.to_frame().loc["x1"], expected.to_frame().loc["x1"], atol=1e-3)
    assert summary.aic == pytest.approx(expected.aic, abs=1e-3)
    coef = estimator_type(["group"], alpha=1).fit(table, Y).coef_[0]
    assert coef[2] == pytest.approx(0.3 * coef[0], 1e-3)


def test_large_frame_gives_the_model_of_an_array(estimator_type):
    table, y = simulate_groups([4] * 6000, coef=np.linspace(-1, 1, 9))
    table = table[["group", *table.columns[:-1]]]
    original = table.copy()
    model = estimator_type(["group"], tol=1e-2).fit(table, y)
    assert_allclose(model.coef_, estimator_type([0], tol=1e-2).fit(table.to_numpy(), y).coef_, 1e-6)
    assert table.equals(original)


@pytest.mark.usefixtures("executor")
def test_offset_shifts_its_coefficient(estimator_type):
    models = [
        make_pipeline(Formula(f"{terms} + {get_term(estimator_type)}"), estimator_type()).fit(X, Y)
        for terms in ("x0", "x0 + offset(2 * x0)")
    ]
    assert_allclose(models[1][-1].coef_[0], [models[0][-1].coef_.item() - 2, 1], atol=1e-4)
    assert_allclose(models[1].predict_proba(X), models[0].predict_proba(X), atol=1e-4)


def test_search_over_pipelines(estimator_type):
    scaler = make_column_transformer((StandardScaler(), ["x0", "x1"]), remainder="passthrough")
    formula = Formula(f"scale(x0) + scale(x1) + {get_term(estimator_type)}")
    scores = []
    for model in (
        make_pipeline(scaler, estimator_type([2])),
        make_pipeline(formula, estimator_type()),
    ):
        grid = {f"{model.steps[-1][0]}__alpha": [1e4, 0]}
        search = GridSearchCV(model, grid, cv=GroupKFold(3), scoring="roc_auc", error_score="raise")
        scores.append(search.fit(X, Y, groups=X["group"]).cv_results_["mean_test_score"])
    assert_allclose(*scores, atol=5e-3)
    assert scores[0].max() > 0.6


def test_reference_reverses_the_signs(estimator_type):
    model = estimator_type(["group"]).fit(X, Y)
    summary, flipped = (summarize(model, X, Y, reference=label) for label in (0, 1))
    assert_allclose(flipped.coef, -summary.coef)
    assert "opposite signs" in " ".join(flipped.notes)


def test_pickles_have_a_format_and_the_same_results(estimator_type):
    model = estimator_type(["group"]).fit(X, Y)
    summary = summarize(model, X, Y)
    loaded_model, loaded_summary = pickle.loads(pickle.dumps((model, summary)))
    assert_allclose(loaded_model.predict_proba(X), model.predict_proba(X))
    assert loaded_summary._repr_html_() == summary._repr_html_()
    assert loaded_summary.estimate_contrast(X, X[:1]).equals(summary.estimate_contrast(X, X[:1]))
    with pytest.raises(ValueError, match="saved in format 99"):
        clone(model).__setstate__(model.__getstate__() | {"_format_version": 99})


@pytest.mark.parametrize("name", ["mixed_effects", "conditional"])
def test_format_5_pickles_give_their_saved_results(name):
    """Each file has a Pipeline with a formula, its summary, X, and their outputs when saved."""
    path = Path(__file__).parents[1] / "saved" / f"format5_{name}.pickle"
    model, summary, columns, probabilities, text = pickle.loads(path.read_bytes())
    assert_allclose(model.predict_proba(pd.DataFrame(columns)), probabilities, rtol=1e-12)
    assert str(summary) == text


@pytest.mark.parametrize("gpu", [pytest.param("real", marks=pytest.mark.cuda), "mock"])
@pytest.mark.parametrize("keys", [["group"], ["group", "half"]])
def test_gpu_gives_the_same_model(estimator_type, keys, gpu):
    table = X.assign(half=np.arange(len(X)) % 2, year=2000 + X["x0"] ** 2 / 1e3)
    expected = estimator_type(keys, device="cpu").fit(table, Y)
    with install_mock_gpu() if gpu == "mock" else nullcontext():
        model = estimator_type(keys, device="cuda").fit(table, Y)
    assert model.device_ == "cuda:0"
    assert_allclose(model.decision_function(table), expected.decision_function(table), atol=1e-4)


def test_invalid_input_raises_and_keeps_the_model(estimator_type):
    model = estimator_type(["group"]).fit(X, Y)
    expected = model.predict_proba(X)
    for table, y, message in (
        (X.assign(x1=np.nan), Y, "NaN. See column 'x1'"),
        (X.assign(x1="text"), Y, "Column 'x1' of X is not numeric"),
        (X.assign(group=X["group"].where(X["x0"] < 2)), Y, "column 'group' has missing values"),
        (X.assign(group=pd.array(["a", None] * 160)), Y, "column 'group' has missing values"),
        (X.rename(columns={"group": "site"}), Y, "has 'group', but the 3 columns"),
        (X.to_numpy(), Y, "Only a data frame has names"),
        (X, Y + (X["x0"] > 0), "Only binary"),
        (pd.DataFrame(np.ones((2, 2002))).add_prefix("x").assign(group=0), [0, 1], "limit.*2,000"),
    ):
        with pytest.raises(ValueError, match=message):
            model.fit(table, y)
    assert_allclose(model.predict_proba(X), expected)
    with pytest.raises(ValueError, match="no grouping column"):
        estimator_type().fit(X, Y)
    with pytest.raises(ValueError, match="cannot fit the grouping term"):
        make_pipeline(Formula("x0 + (1 | group) + strata(group)"), estimator_type()).fit(X, Y)


def test_unsupported_analyses_raise(estimator_type):
    model = estimator_type(["group"]).fit(X, Y)
    summary = summarize(model, X, Y)
    for analysis, message in (
        (lambda: summarize(model, X[:200], Y[:200]), "not fitted to this data"),
        (lambda: summarize(model, X, Y, cov_type="HC0"), "models the groups itself"),
        (lambda: compute_influence(model, X, Y), "treats the rows as independent"),
        (lambda: summary.marginal_effects(X), "depend on each row's group"),
        (lambda: summary.predict_interval(X), "depend on each row's group"),
        (lambda: summary.lr_test(summary), "its rows are grouped"),
    ):
        with pytest.raises(ValueError, match=message):
            analysis()
