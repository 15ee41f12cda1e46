"""`Formula`: its output columns, their names, input validation and serialization."""

import datetime
import pickle
import subprocess
import sys
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from skl_torch_logreg import Formula

rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "race": rng.choice(["White", "Black", "Other"], 200),
        "smoke": rng.random(200) < 0.4,
        "age": rng.integers(18, 90, 200),
        "stage": rng.integers(1, 4, 200),
        "blood-pressure": rng.normal(120, 10, 200),
    },
    index=rng.permutation(200) // 2,
)


def fit_feature_names(formula, X=PEOPLE, **options):
    return Formula(formula, **options).fit(X).get_feature_names_out().tolist()


@pytest.mark.parametrize(
    "formula",
    [
        "race * smoke + bs(age, df=4)",
        "0 + race:C(stage)",
        "race + race:age + race:C(stage)",
        "(race + C(stage) + age) ** 3",
        "race / age",
        "log(age) + I(age ** 2) + poly(`blood-pressure`, 2)",
        "C(race, contr.sum) * scale(age) + C(stage, contr.poly)",
        "C(race, Treatment('White')) + Q('blood-pressure')",
        "bs(age, df=5, include_intercept=True) + I(race == 'Black')",
        "C(stage, levels=[3, 1, 2, 7]) + C(age > 50)",
        ". - age",
    ],
)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_output_matches_formulaic(formula, is_sparse):
    expected = formulaic.model_matrix(formula, PEOPLE.reset_index(drop=True))
    expected = expected.drop(columns="Intercept", errors="ignore").to_numpy(float)
    transformer = Formula(formula, sparse=is_sparse)
    actual = transformer.fit_transform(PEOPLE)
    restored = pickle.loads(pickle.dumps(transformer))
    for matrix, rows in [
        (actual, slice(None)),
        (restored.transform(PEOPLE[7:8]), slice(7, 8)),
        (clone(restored).fit_transform(pl.from_pandas(PEOPLE)), slice(None)),
    ]:
        assert sparse.issparse(matrix) == is_sparse
        assert_allclose(matrix.toarray() if is_sparse else matrix, expected[rows], atol=1e-12)
    assert len(set(restored.get_feature_names_out())) == len(restored.terms_) == actual.shape[1]


def test_feature_names_terms_and_levels():
    formula = Formula("race * smoke + C(stage)", reference={"race": "White", "stage": 3})
    frame = formula.set_output(transform="pandas").fit_transform(PEOPLE)
    assert list(frame) == [
        *("race[Black]", "race[Other]", "smoke", "stage[1]", "stage[2]"),
        *("race[Black]:smoke", "race[Other]:smoke"),
    ]
    assert list(formula.terms_) == [*["race"] * 2, "smoke", *["stage"] * 2, *["race:smoke"] * 2]
    assert formula.levels_ == {"race": ["White", "Black", "Other"], "stage": [3, 1, 2]}
    assert_array_equal(frame.index, PEOPLE.index)
    assert_array_equal(frame["race[Other]:smoke"], (PEOPLE["race"] == "Other") & PEOPLE["smoke"])
    assert fit_feature_names("C(stage) + stage") == ["C(stage)[2]", "C(stage)[3]", "stage"]


def test_categorical_dtype_defines_level_order_and_unused_levels_are_dropped():
    levels = ["Asian", "White", "Other", "Black"]
    pandas_frame = PEOPLE.astype({"race": pd.CategoricalDtype(levels), "stage": "category"})
    polars_frame = pl.from_pandas(PEOPLE).cast({"race": pl.Enum(levels)})
    assert fit_feature_names("race + stage", pandas_frame) == [
        "race[Other]",
        "race[Black]",
        "stage[2]",
        "stage[3]",
    ]
    assert fit_feature_names("race", polars_frame) == ["race[Other]", "race[Black]"]
    assert fit_feature_names("age", PEOPLE.assign(age=pd.cut(PEOPLE["age"], [0, 50, 99]))) == [
        "age[(50, 99]]"
    ]


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(object),
        lambda X: X.convert_dtypes(),
        lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
        lambda X: X.astype({"age": "int8", "race": "category", "stage": float}),
        lambda X: X[X.columns[::-1]].assign(unused=np.nan),
        lambda X: pl.from_pandas(X).cast({"race": pl.Categorical}),
    ],
)
def test_output_is_independent_of_column_dtypes(convert):
    formula = Formula("race * smoke + I(age ** 3) + C(stage)")
    expected = formula.fit_transform(PEOPLE)
    assert_array_equal(formula.transform(convert(PEOPLE)), expected)
    assert_array_equal(clone(formula).fit_transform(convert(PEOPLE)), expected)


def test_transform_coerces_columns_that_were_numeric_in_fit():
    formula = Formula("I(age * 2)").fit(PEOPLE)
    assert_array_equal(formula.transform(PEOPLE.astype(str))[:, 0], 2 * PEOPLE["age"])


def create_modified_frame(column, value):
    X = PEOPLE.astype({column: object})
    X.iloc[5, X.columns.get_loc(column)] = value
    return X.infer_objects()


@pytest.mark.parametrize(
    ("formula", "X", "message"),
    [
        ("race", create_modified_frame("race", None), "'race' has a missing value.*row 5"),
        (
            "race",
            pl.from_pandas(create_modified_frame("race", None)),
            "'race' has a missing value.*row 5",
        ),
        ("race", create_modified_frame("race", " "), "'race' has a blank value, ' ', in row 5"),
        ("age", create_modified_frame("age", np.nan), "'age' has a missing value, nan, in row 5"),
        ("I(age > 50)", create_modified_frame("age", np.nan), "'age' has a missing value"),
        ("C(stage)", create_modified_frame("stage", np.nan), "'stage' has a missing value"),
        ("age", create_modified_frame("age", np.inf), "'age' has an infinite value, inf, in row 5"),
        (
            "log(age)",
            create_modified_frame("age", 0),
            r"'age'.*non-finite log\(age\), 0.0, in row 5",
        ),
        ("age", create_modified_frame("age", " "), "'age'.* ' ', in row 5"),
        (
            "bs(age, df=4)",
            create_modified_frame("age", "n/a").astype(str),
            "'age'.* 'n/a', in row 5",
        ),
        ("age", PEOPLE.assign(age=pd.Timestamp(2020, 1, 1)), "'age' has the type datetime"),
        ("age", PEOPLE.assign(age=datetime.date(2020, 1, 1)), "'age' has the type datetime"),
        ("age", PEOPLE.assign(age=datetime.time(9)), "'age' has the type datetime"),
        ("age", PEOPLE.assign(age=pd.Period("2020-01")), "'age' has the type .*Period"),
        ("age", pl.DataFrame({"age": [datetime.date(2020, 1, 1)]}), "'age' has the type datetime"),
        ("age", PEOPLE.rename(columns={"age": "Age"}), "Did you mean 'Age'"),
        ("log(age)", PEOPLE.rename(columns={"age": "Age"}), "Did you mean 'Age'"),
        ("age", PEOPLE.rename(columns={"stage": "age"}), "more than one column"),
        ("age", PEOPLE.to_numpy(), "data frame"),
        ("age", PEOPLE[:0], "no rows"),
    ],
)
def test_invalid_values_raise_in_fit_and_transform(formula, X, message):
    with pytest.raises(ValueError, match=message):
        Formula(formula).fit(X)
    with pytest.raises(ValueError, match=message):
        Formula(formula).fit(PEOPLE).transform(X)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("smoke ~ age", {}, "right-hand side of the ~"),
        ("age +* (", {}, "not a valid formula"),
        ("blood-pressure", {}, "backticks"),
        ("1", {}, "produces 0 columns"),
        ("2:age", {}, "number in a term"),
        ("C(age):C(`blood-pressure`):C(age + 1):race", {}, "must produce from 1 to"),
        ("race", {"reference": {"race": "white"}}, "Did you mean 'White'"),
        ("stage", {"reference": {"stage": 1}}, r"Write C\(name\)"),
        ("C(stage, levels=[1, 2])", {}, "'stage' has a level.* 3"),
        ("age", {"handle_unknown": "ignore"}, "handle_unknown"),
    ],
)
def test_invalid_formula_or_parameter_raises(formula, options, message):
    transformer = Formula(formula, **options)
    with pytest.raises(ValueError, match=message):
        transformer.fit(PEOPLE)
    with pytest.raises(NotFittedError):
        transformer.transform(PEOPLE)


def test_numeric_text_is_categorical_only_if_integral_or_low_cardinality():
    X = PEOPLE.astype(str).assign(children=np.resize(["0", "1", "2", "3+"], 200))
    assert len(fit_feature_names("age + children", X)) == PEOPLE["age"].nunique() - 1 + 3
    assert len(fit_feature_names("C(`blood-pressure`)", X)) == 199
    with pytest.raises(ValueError, match="'blood-pressure' contains numbers stored as text"):
        fit_feature_names("`blood-pressure`", X)


def test_blank_value_in_telco_dataset_raises(get_shared_path):
    with pytest.raises(ValueError, match=r"'TotalCharges'.*' ', in row 488"):
        fit_feature_names(
            "tenure + TotalCharges", pd.read_csv(get_shared_path("telco_churn.csv.gz"))
        )


def test_unknown_level_raises_unless_handle_unknown_is_most_common():
    X = create_modified_frame("race", "white")
    with pytest.raises(ValueError, match=r"'race'.*not seen in fit, 'white'.*Did you mean 'White'"):
        Formula("race").fit(PEOPLE).transform(X)
    transformer = Formula("race", handle_unknown="most_common").fit(PEOPLE)
    most_common_frame = create_modified_frame("race", PEOPLE["race"].mode()[0])
    assert_array_equal(transformer.transform(X), transformer.transform(most_common_frame))


def test_high_cardinality_output_is_sparse():
    shop = np.arange(50_000) % 5000
    X = pd.DataFrame(
        {"shop": [f"s{index:04}" for index in shop], "price": np.linspace(1, 2, len(shop))}
    )
    features = Formula("shop * price").fit_transform(X)
    assert sparse.issparse(features)
    assert features.shape == (50_000, 9999)
    assert_allclose(features @ np.r_[np.zeros(5000), np.arange(1, 5000)], shop * X["price"])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_pipeline_loads():
    with open(Path(__file__).parents[1] / "saved" / "pipeline_with_formula.pickle", "rb") as file:
        model, rows, expected_logits = pickle.load(file)
    assert_allclose(model.decision_function(pd.DataFrame(rows)), expected_logits)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_format_1_formula_preserves_its_fitted_columns():
    """The formula has a sum of booleans, `cr`, quoted names and dates."""
    with open(Path(__file__).parents[1] / "saved" / "formula_format1.pickle", "rb") as file:
        formula, rows, expected = pickle.load(file)
    X = pd.DataFrame(rows)
    for restored in (formula, pickle.loads(pickle.dumps(formula))):
        assert_allclose(restored.transform(X), expected)
        assert len(restored.get_feature_names_out()) == len(restored.terms_) == len(expected[0])
    formula.set_params(formula="I(g + g)")
    assert_array_equal(pickle.loads(pickle.dumps(formula.fit(X))).transform(X)[:, 0], 2 * X["g"])


def test_serialized_keys_match_format_2():
    """Renaming a field of `Factor` requires an entry in `serialization._KEYS_BY_FIELD`."""
    state = Formula("race").fit(PEOPLE).__getstate__()["_design"]
    assert state.keys() == {"factors", "parts", "numeric", "format_version"}
    assert state["format_version"] == 2
    assert state["factors"]["race"].keys() == {
        *("expression", "is_column", "state", "inputs", "name", "suffixes", "reduced_suffixes"),
        *("is_boolean", "levels", "unobserved_levels", "coding", "most_common"),
    }


def test_importing_the_package_does_not_import_formulaic():
    code = "import sys, skl_torch_logreg; sys.exit('formulaic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_reference_is_refused_for_a_coding_without_one():
    frame = pd.DataFrame({"a": list("xyzxyz")})
    with pytest.raises(ValueError, match=r"reference has a level for 'a', but C\(a, contr.sum\)"):
        Formula("C(a, contr.sum)", reference={"a": "y"}).fit(frame)
