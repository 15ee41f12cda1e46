"""Arrow tables and pandas' `ArrowDtype` give the results of the equivalent pandas data."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skl_torch_logreg import Formula, LogisticRegression, TorchOrdinalClassifier, summarize
from skl_torch_logreg.plot import SigmoidDisplay

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "dose": RNG.integers(10, 90, 200) / 4,
        "arm": pd.Categorical.from_codes(RNG.integers(2, size=200), ["placebo", "drug"], True),
        "site": RNG.choice(["north", "east", "west"], 200),
    }
)
LATENT = 0.1 * X["dose"] - 1.5 + (X["arm"] == "drug") + RNG.logistic(size=200)
Y = (LATENT > 0).astype(int)
CONVERTERS = {
    "arrow_dtype": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pyarrow": lambda table: table,
}


def create_table(frame, **columns):
    """A table of two chunks, with `columns` in place of those of `frame`."""
    table = pa.table({name: pa.array(column) for name, column in frame.items()} | columns)
    return pa.concat_tables([table[:70], table[70:]])


def create_decimals(values):
    return pa.array([Decimal(str(value)) for value in values], pa.decimal128(6, 2))


def summarize_steps(steps, X, y=Y, estimator_type=LogisticRegression, **options):
    return summarize(make_pipeline(*steps, estimator_type(alpha=0)).fit(X, y), X, y, **options)


@pytest.fixture(params=CONVERTERS)
def convert_table(request):
    return CONVERTERS[request.param]


@pytest.mark.parametrize(
    ("estimator_type", "levels"),
    [
        (LogisticRegression, ["control", "case"]),
        (LogisticRegression, ["none", "mild", "severe"]),
        (TorchOrdinalClassifier, ["none", "mild", "severe"]),
    ],
)
def test_an_ordered_dictionary_orders_the_classes(estimator_type, levels, convert_table):
    y = pd.qcut(LATENT, len(levels), levels)
    arrow_y = convert_table(create_table(y.to_frame("y")))["y"]
    actual = summarize_steps([], X[["dose"]], arrow_y, estimator_type).to_frame()
    assert_frame_equal(actual, summarize_steps([], X[["dose"]], y, estimator_type).to_frame())
    assert actual["coef"].iloc[-1] > 0


def test_an_ordered_dictionary_sets_the_reference_level(convert_table):
    table = convert_table(create_table(X))
    actual = summarize_steps([Formula("arm + site + dose")], table).to_frame()
    assert_frame_equal(actual, summarize_steps([Formula("arm + site + dose")], X).to_frame())
    assert actual.index[1] == "arm[drug]"


def test_an_unordered_dictionary_is_a_category_with_sorted_levels(convert_table):
    codes = pa.array([3, 1, 2] * 66 + [1, 7]).dictionary_encode()
    table = convert_table(create_table(X, site=codes))
    assert Formula("site").fit(table).levels_ == {"site": [1, 2, 3, 7]}
    model = make_pipeline(Formula("site + dose"), LogisticRegression())
    assert np.isfinite(cross_val_score(model, table, Y, error_score="raise")).all()
    with pytest.raises(ValueError, match="'site' is an unordered category"):
        summarize_steps([], convert_table(create_table(X[["dose"]], site=codes)))


@pytest.mark.parametrize("dose", [X["dose"], X["dose"] // 2.5], ids=["many_values", "few_values"])
@pytest.mark.parametrize("step", [Formula("dose"), StandardScaler()], ids=["formula", "scaler"])
@pytest.mark.parametrize("convert", [*CONVERTERS.values(), pl.from_arrow])
def test_a_decimal_column_has_one_slope(dose, step, convert):
    table = convert(pa.table({"dose": create_decimals(dose)}))
    actual = summarize_steps([step], table).marginal_effects(table)
    expected = summarize_steps([step], dose.to_frame()).marginal_effects(dose.to_frame())
    assert_frame_equal(actual, expected)


def test_a_null_decimal_raises(convert_table):
    table = convert_table(pa.table({"dose": pa.array([Decimal("1.5"), None])}))
    with pytest.raises(ValueError, match=r"'dose' has a missing value.*row 1"):
        Formula("dose").fit(table)


@pytest.mark.parametrize(
    ("steps", "names"),
    [
        ([], ["dose"]),
        ([Formula("dose * arm + site")], list(X)),
        ([Formula("dose * arm + site"), StandardScaler()], list(X)),
        (
            [
                make_column_transformer(
                    (StandardScaler(), ["dose"]), (OneHotEncoder(drop="first"), ["arm", "site"])
                )
            ],
            list(X),
        ),
    ],
)
def test_every_result_equals_that_of_pandas(steps, names, convert_table):
    def compute_frames(frame, groups):
        options = {"cov_type": "cluster", "groups": groups}
        summary = summarize_steps(steps, frame, **options)
        return [
            summary.to_frame(),
            summary.marginal_effects(frame),
            summary.predict_interval(frame),
            summary.estimate_contrast(frame, frame[:1]),
        ]

    groups = pd.DataFrame({"clinic": np.arange(200) % 40, "month": np.arange(200) // 4})
    actual = compute_frames(*(convert_table(create_table(part)) for part in (X[names], groups)))
    for frames in zip(actual, compute_frames(X[names], groups), strict=True):
        assert_frame_equal(*frames)


def test_an_error_names_the_text_column_of_a_table():
    with pytest.raises(ValueError, match="Column 'site' of X is not numeric"):
        LogisticRegression().fit(create_table(X[["dose", "site"]]), Y)


def test_the_sigmoid_axis_has_the_name_of_the_column():
    table = create_table(X[["dose"]])
    model = LogisticRegression().fit(table, Y)
    display = SigmoidDisplay.from_estimator(model, table, Y, ax=Figure().subplots())
    assert display.ax_.get_xlabel() == "dose"
    assert_allclose(display.x, X["dose"])
