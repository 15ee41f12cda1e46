"""Grouping terms, which pass their labels to the estimator."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import (
    Formula,
    LogisticRegression,
    LogisticRegressionCV,
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    fit_many,
)
from skl_torch_logreg.inference.preprocessing.feature_lineage import Lineage
from skl_torch_logreg.inference.preprocessing.unseen_levels import find_unseen_levels
from skl_torch_logreg.problem.columns import Columns

ROWS = pd.DataFrame(
    {"x": np.arange(12.0), "school": [10, 20, 30] * 4, "class": list("abab") * 3},
    index=range(100, 112),
)
Y = np.arange(12) % 2


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("(1 | school) + x", ["x", "(1 | school)"]),
        ("x + (1|school/class)", ["x", "(1 | school)", "(1 | school:class)"]),
        ("x + (1 | school:class) + (1 || class)", ["x", "(1 | school:class)", "(1 | class)"]),
        ("1 + (1 | school)", ["(1 | school)"]),
        ("0 + class + (1 | school)", ["class[a]", "class[b]", "(1 | school)"]),
        (". + (1 | school)", ["x", "class[b]", "(1 | school)"]),
        (".^2 + strata(school)", ["x", "class[b]", "x:class[b]", "strata(school)"]),
        (". + strata(school,class)", ["x", "strata(school, class)"]),
        ("school + (1 | school)", ["school", "(1 | school)"]),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_grouping_columns_follow_the_numeric_ones(formula, names, sparse):
    transformer = Formula(formula, sparse=sparse)
    output = transformer.fit_transform(ROWS)
    assert list(output) == transformer.get_feature_names_out().tolist() == names
    assert transformer.terms_.shape == (len(names),)
    assert transformer.terms_[-1] == names[-1]
    assert "to_numpy" in dir(output)
    assert output.index.equals(ROWS.index)
    assert output.notna().all(axis=None)
    assert_frame_equal(pickle.loads(pickle.dumps(transformer)).transform(ROWS), output)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame])
def test_labels_are_raw_and_may_be_unseen(convert):
    formula = Formula("x + (1 | school/class)").fit(convert(ROWS.to_dict("list")))
    X = convert({"x": [1, 2], "school": [2**60 + 1, 10], "class": ["new", "a"]})
    output = formula.transform(X)
    assert output["(1 | school)"].dtype == np.int64
    assert output["(1 | school)"].tolist() == [2**60 + 1, 10]
    assert output["(1 | school:class)"].tolist() == [f"{2**60 + 1}:new", "10:a"]
    assert not find_unseen_levels([formula], X, 2).any()


def test_combined_labels_are_unambiguous():
    X = pd.DataFrame({"a": ["p:q", "p", "p\\", 1, 1.0], "b": ["r", "q:r", "q:r", "s", "s"]})
    labels = Formula("strata(a, b)").fit_transform(X)["strata(a, b)"]
    assert_array_equal(pd.factorize(labels)[0], [0, 1, 2, 3, 3])


def test_format_3_opens():
    with open(Path(__file__).parents[1] / "saved" / "formula_format3.pickle", "rb") as file:
        formula = pickle.load(file)
    expected = Formula("cut(x, 3) + offset(x) + (1 | school/class)").fit_transform(ROWS)
    assert_frame_equal(formula.transform(ROWS), expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("(x | school)", "Random slopes are not supported"),
        ("(1 + x | school)", "Random slopes are not supported"),
        ("(0 + x || school)", "Random slopes are not supported"),
        ("x:(1 | school)", r"\(1 \| school\) cannot be in an interaction"),
        ("x * strata(school)", r"strata\(school\) cannot be in an interaction"),
        ("x + (1 | schol)", "Did you mean 'school'"),
        ("x + (1 | log(school))", "columns of X, not expressions"),
        ("x + (1 | 1)", "number in a term"),
        ("x + (1 | missing)", "'missing' has a missing value, nan, in row 0"),
    ],
)
def test_invalid_grouping_terms_raise(formula, message):
    with pytest.raises(ValueError, match=message):
        Formula(formula).fit(ROWS.assign(missing=np.nan))


@pytest.mark.parametrize(
    "fit",
    [
        lambda X: LogisticRegression().fit(X, Y),
        lambda X: LogisticRegressionCV().fit(X, Y),
        lambda X: TorchOrdinalClassifier().fit(X, Y),
        lambda X: TorchLogisticClassifier().partial_fit(X, Y, classes=[0, 1]),
        lambda X: TorchLogisticClassifier(target_type="multilabel").fit(X, np.c_[Y, 1 - Y]),
        lambda X: TorchLogisticClassifierCV(target_type="multilabel").fit(X, np.c_[Y, 1 - Y]),
        lambda X: fit_many(TorchLogisticClassifier(), X, [Y, 1 - Y]),
        lambda X: fit_many(TorchLogisticClassifier(), [X, X], Y),
    ],
)
@pytest.mark.parametrize(
    ("term", "required"),
    [("(1 | class)", "TorchMixedEffectsClassifier"), ("strata(school)", "TorchConditional")],
)
def test_other_estimators_name_the_required_class(fit, term, required):
    with pytest.raises(ValueError, match=required):
        fit(Formula(f"x + {term}").fit_transform(ROWS))


def test_a_scaler_does_not_read_labels_as_numbers():
    model = make_pipeline(Formula("x + (1 | school)"), StandardScaler(), LogisticRegression())
    with pytest.raises(ValueError, match=r"\(1 \| school\).*must directly precede"):
        model.fit(ROWS, Y)


def test_lineage_has_a_feature_for_each_column():
    formula = Formula("x + (1 | school/class)").fit(ROWS)
    names = formula.get_feature_names_out()
    lineage = Lineage([formula], list(ROWS), Columns(len(names), names))
    assert [feature.group for feature in lineage.features] == names.tolist()
    sources = [feature.sources for feature in lineage.features]
    assert sources == [{"x"}, {"school"}, {"school", "class"}]
    assert lineage.find_interactions() == {}
