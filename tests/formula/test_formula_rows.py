"""A row's features depend only on that row and on the fitted state."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline

from skl_torch_logreg import Formula, LogisticRegression

INDEPENDENT_TEMPLATES = [
    *("{0}", "center({0})", "scale({0})", "abs({0})", "({0} > z)", "({0} * z)", "(-{0})"),
    *("np.clip({0}, -1, 1)", "np.where(a == 'p', {0}, z)", "(center({0}) * center({0}))"),
    *("np.maximum({0}, np.zeros(len(z)))", "scale({0}, center=np.median(z))"),
    *("({0} + z.round(1))", "({0} + a.isin(['p', 'q']))", "({0} + z.map(lambda x: x + 1))"),
]
DEPENDENT_TEMPLATES = [
    *("({0} - np.mean({0}))", "({0} / np.max(abs({0})))", "np.cumsum({0})", "({0} + z.rank())"),
    *("({0} * len(z))", "np.roll({0}, 1)", "({0} + (z > z.median()))"),
]
TERM_TEMPLATES = [
    "I({0})",
    "I({0}):a",
    "poly({0} + z, 2)",
    "bs({0} + z, df=5)",
    "ns({0} + z, df=3)",
]


def create_frame(seed, row_count=30):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count))
    return pd.DataFrame({"x": x, "z": z, "a": rng.permutation(np.resize(list("pqr"), row_count))})


@pytest.mark.parametrize("seed", range(40))
def test_formula_raises_or_rowwise_transform_matches_batch_transform(seed):
    rng = np.random.default_rng(seed)
    expression = "x"
    templates = list(rng.choice(INDEPENDENT_TEMPLATES, 2))
    is_dependent = seed % 2 == 1
    if is_dependent:
        templates.insert(rng.integers(3), rng.choice(DEPENDENT_TEMPLATES))
    for template in templates:
        expression = template.format(expression)
    formula = Formula(rng.choice(TERM_TEMPLATES).format(expression))
    try:
        formula.fit(create_frame(seed))
    except ValueError as error:
        assert is_dependent and "depends on the other rows" in str(error)
        return
    X = create_frame(seed + 1000, row_count=8)
    restored = pickle.loads(pickle.dumps(formula))
    rows = [restored.transform(X[index : index + 1]) for index in range(len(X))]
    assert_allclose(np.vstack(rows), formula.transform(X), atol=1e-12)


@pytest.mark.parametrize(
    "formula",
    [
        "I(x - x.mean())",
        "I(x - np.mean(x))",
        "I(x - sum(x) / len(x))",
        "I(x - x.min())",
        "I(x > x.median())",
        "C(x > np.quantile(x, 0.9))",
        "I(x.clip(upper=x.quantile(0.99)))",
        "I(x.where(x > -99, x.mean()))",
        "I(x.where(x > -99, x.max()))",
        "I(x.groupby(a).transform('mean'))",
        "I(a.map(a.value_counts()))",
        "I(a.astype('category').cat.codes)",
        "I(x.shift())",
        "I(x - x[0])",
        "I(x * (x @ z))",
        "I(x + np.arange(len(x)))",
        "I(x + np.random.default_rng().random(len(x)))",
        "bs(x.rank(), df=4)",
        "scale(x, center=z)",
        "np.sort(x)",
    ],
)
def test_fit_rejects_an_expression_that_depends_on_other_rows(formula):
    with pytest.raises(ValueError, match=r"depends on the other rows.*center\("):
        Formula(formula).fit(create_frame(0).sort_values("x"))


def create_rare_level_data(level="rare"):
    X = create_frame(0, row_count=90)
    X.loc[5, "a"] = level
    return X, np.random.default_rng(1).random(90) < np.where(X["x"] > 0, 0.8, 0.2)


@pytest.mark.parametrize("formula", ["a", "C(a, contr.sum)", "factor(a):x"])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_only_levels_declared_in_fit_are_encoded_as_the_most_common(formula, library):
    def create_categorical_frame(values, levels):
        X = pd.DataFrame({"a": values, "x": 2.0})
        if library == "polars":
            return pl.from_pandas(X).cast({"a": pl.Enum(levels)})
        return X.astype({"a": pd.CategoricalDtype(levels)})

    transformer = Formula(formula).fit(create_categorical_frame(list("pqqr"), list("pqrs")))
    transformer = pickle.loads(pickle.dumps(transformer))
    declared_frame = pd.DataFrame({"a": ["s", "q"], "x": 2.0})
    assert_array_equal(*transformer.transform(declared_frame))
    with pytest.raises(ValueError, match=r"not seen in fit, 't'.*categorical dtype.*'most_common'"):
        transformer.transform(create_categorical_frame(["t"], list("pqrst")))
    with pytest.raises(ValueError, match="not seen in fit, 's'"):
        transformer.set_params(handle_unknown="error").transform(declared_frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "not seen in fit, 'P'"), ({"reference": {"a": "Q"}}, "reference 'Q' is not a level")],
)
def test_cross_validation_raises_for_a_misspelled_level(options, message):
    X, y = create_rare_level_data("P")
    model = make_pipeline(Formula("a + x", **options), LogisticRegression())
    with pytest.raises(ValueError, match=message):
        cross_val_score(model, X, y, error_score="raise")


@pytest.mark.parametrize("reference", [None, {"a": "rare"}])
def test_cross_validation_equals_a_loop_over_its_folds(reference):
    X, y = create_rare_level_data()
    X = X.astype({"a": "category"})
    model = make_pipeline(Formula("a + bs(x, df=4)", reference=reference), LogisticRegression())
    expected = [
        clone(model).fit(X.iloc[train], y[train]).score(X.iloc[test], y[test])
        for train, test in KFold(3).split(X)
    ]
    assert_allclose(cross_val_score(model, X, y, cv=KFold(3), error_score="raise"), expected)


def test_grid_search_is_independent_of_column_transformer_n_jobs():
    X, y = create_rare_level_data()
    X = X.astype({"a": "category"})
    scores = []
    for job_count in (1, 2):
        steps = [("a", Formula("a"), ["a"]), ("x", Formula("x"), ["x"])]
        model = make_pipeline(ColumnTransformer(steps, n_jobs=job_count), LogisticRegression())
        grid = {"logisticregression__alpha": [1e5, 1]}
        with parallel_config(backend="threading"):
            search = GridSearchCV(model, grid, cv=3, error_score="raise").fit(X, y)
        scores.append(search.cv_results_["mean_test_score"])
    assert_allclose(*scores)
