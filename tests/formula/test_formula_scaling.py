"""The size limits and memory of large formulas."""

import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

from skl_torch_logreg import Formula, LogisticRegression, summarize


def create_frame(column_count, values):
    cells = np.random.default_rng(0).choice(values, (200, column_count))
    return pd.DataFrame(cells).add_prefix("x")


def join_columns(column_count, operator):
    return operator.join(f"x{index}" for index in range(column_count))


@pytest.mark.parametrize(
    ("formula", "X", "column_count"),
    [
        ("(.)**6", create_frame(10, [1.0, 2.0]), 847),
        ("(.)**6", create_frame(10, ["u", "v"]), 847),
        ("(.)**1000000000", create_frame(10, [1.0, 2.0]), 1023),
        (join_columns(9, ":"), create_frame(9, ["u", "v"]), 511),
        (join_columns(9, "*"), create_frame(9, ["u", "v"]), 511),
    ],
)
def test_high_order_interactions_have_the_expected_column_count(formula, X, column_count):
    assert Formula(formula).fit_transform(X).shape == (200, column_count)


@pytest.mark.parametrize("formula", ["(.)**3", join_columns(40, "*"), join_columns(40, ":")])
def test_oversized_formula_is_rejected(formula):
    X = create_frame(200, ["u", "v"])
    with pytest.raises(ValueError, match="limit is"):
        Formula(formula).fit(X)


@pytest.mark.parametrize("formula", ["C(a, contr.sum)", "x * C(a, contr.sum)"])
def test_memory_is_proportional_to_the_nonzeros(formula):
    X = pd.DataFrame({"a": np.arange(50_000) % 1000, "x": 2.0})
    Formula(formula).fit(X[:10])  # imports the modules
    tracemalloc.start()
    try:
        features = Formula(formula).fit_transform(X)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100 * features.nnz < 30e6


def create_mixed_frame():
    rng = np.random.default_rng(0)
    columns = {"a": np.arange(600) % 12, "b": rng.choice(list("pqr"), 600)}
    return pd.DataFrame({**columns, "x": rng.normal(size=600)})


@pytest.mark.parametrize(
    "formula",
    [
        "x * C(a, contr.sum) * b",
        "b * C(a, contr.sum) + x",
        "C(a, contr.sum) * C(a % 11, contr.sum)",
    ],
)
def test_sum_contrast_interactions_match_formulaic(formula):
    X = create_mixed_frame()
    assert_allclose(
        Formula(formula).fit_transform(X), formulaic.model_matrix(formula, X).iloc[:, 1:]
    )


def test_marginal_effects_do_not_depend_on_the_contrasts():
    X = create_mixed_frame()
    y = np.random.default_rng(1).integers(2, size=600)
    effects = []
    for formula in ("C(a) * x + b", "C(a, contr.sum) * x + b"):
        model = make_pipeline(Formula(formula), LogisticRegression(alpha=0)).fit(X, y)
        effects.append(summarize(model, X, y).marginal_effects(X)["effect"])
    assert_allclose(*effects, atol=1e-5)
