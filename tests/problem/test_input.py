"""Input containers, dtypes and validation."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchLogisticClassifierCV, TorchOrdinalClassifier

X, Y = simulate(60, 3)
X = np.c_[X[:, 0], (X[:, 1] * 5).round(), X[:, 2] > 0]
FRAME = pd.DataFrame(X, columns=["height", "count", "flag"])


@pytest.mark.parametrize(
    "X_input",
    [
        X.tolist(),
        X.astype(object),
        FRAME.astype({"count": int, "flag": bool}),
        FRAME.astype({"height": "Float64", "count": "Int64", "flag": "boolean"}),
        FRAME.astype({"flag": bool}).convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(FRAME.astype({"count": int, "flag": bool})),
        pytest.param(
            torch.tensor(X, requires_grad=True),
            marks=pytest.mark.filterwarnings("ignore:X requires grad"),
        ),
        torch.tensor(X).to_sparse(),
    ],
)
def test_containers(X_input):
    expected = Classifier().fit(X, Y).predict_proba(X)
    assert_allclose(Classifier().fit(X_input, Y).predict_proba(X_input), expected)


@pytest.mark.parametrize("n_rows", [100, 300_000])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.uint32, bool])
def test_integer_and_boolean_dtypes_convert_to_float64(dtype, n_rows):
    features, y = simulate(n_rows, 15)
    X_input = (features * 2).clip(0).astype(dtype)
    expected = Classifier().fit(X_input.astype(float), y).predict_proba(X_input.astype(float))
    probabilities = Classifier().fit(X_input, y).predict_proba(X_input)
    assert probabilities.dtype == np.float64
    assert_allclose(probabilities, expected, atol=1e-6)


@pytest.mark.parametrize(
    "convert_input",
    [
        list,
        pd.Series,
        pd.Categorical,
        pl.Series,
        lambda y: pd.Series(y, dtype="category"),
        lambda y: y.astype(object),
    ],
)
def test_containers_of_string_labels(convert_input):
    string_labels = np.array(["yes", "no"])[Y]
    predicted = Classifier().fit(X, convert_input(string_labels)).predict(X)
    assert_array_equal(predicted, np.array(["yes", "no"])[Classifier().fit(X, Y).predict(X)])


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "int64[pyarrow]", "category"])
def test_nullable_labels(dtype):
    assert_array_equal(
        Classifier().fit(X, pd.Series(Y).astype(dtype)).predict(X),
        Classifier().fit(X, Y).predict(X),
    )


def test_rare_label_absent_from_the_row_sample():
    features, y = simulate(5000, 2)
    y[1] = 7
    assert Classifier().fit(features, y).classes_.tolist() == [0, 1, 7]


def test_tensor_input_returns_tensors():
    model = Classifier().fit(torch.tensor(X), torch.tensor(Y), torch.ones(60))
    for method in (model.predict, model.predict_proba, model.decision_function):
        assert isinstance(method(torch.tensor(X)), torch.Tensor)
        assert_allclose(method(torch.tensor(X)), method(X))
    assert model.score(torch.tensor(X), torch.tensor(Y)) == model.score(X, Y)


def test_feature_names_are_checked():
    model = Classifier().fit(FRAME, Y)
    with pytest.raises(ValueError, match="same order"):
        model.predict(FRAME.iloc[:, ::-1])
    assert not hasattr(model.fit(X, Y), "feature_names_in_")


def make_invalid_frame(value):
    frame = FRAME.astype({"count": object if isinstance(value, str) else "Float64"})
    frame.loc[7, "count"] = value
    return frame


@pytest.mark.parametrize(
    "model",
    [
        Classifier(),
        Classifier(l1_ratio=1),
        Classifier(solver="sgd"),
        Classifier(max_iter=0),
        TorchLogisticClassifierCV(),
        TorchOrdinalClassifier(),
    ],
)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((make_invalid_frame(pd.NA), Y), "NaN. See column 'count'"),
        ((make_invalid_frame(np.inf), Y), "infinity. See column 'count'"),
        ((make_invalid_frame(pd.NA), Y, np.arange(60) != 7), "NaN. See column 'count'"),
        ((make_invalid_frame("?"), Y), "Column 'count' of X is not numeric"),
        ((make_invalid_frame("?").to_numpy(), Y), "Column 1 of X is not numeric"),
        ((pl.from_pandas(FRAME).with_columns(city=pl.lit("Oslo")), Y), "Column 'city'"),
        ((FRAME.assign(day=pd.Timestamp("2020-01-01")), Y), "Column 'day' of X is not numeric"),
        ((X, np.ones(60)), "only one class"),
        ((X, X[:, 0]), "continuous"),
        ((X, np.where(Y, 1, np.nan)), "y contains NaN"),
        ((X, pd.Series(["a", None, "b"] * 20)), "y has missing values"),
        ((X, Y[:-1]), "X has 60 rows and y has 59"),
        ((X, Y, -np.ones(60)), "Negative values.*sample_weight"),
        ((X, Y, np.full(60, np.nan)), "sample_weight contains NaN"),
        ((X, Y, np.ones(59)), "sample_weight.shape"),
    ],
)
def test_invalid_data_raises(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)


@pytest.mark.parametrize("shape", [(60_000, 20, 2), (12_000, 90, 8), (40, 600, 2), (900, 800, 2)])
@pytest.mark.parametrize("convert_input", [np.asarray, sp.csr_array, lambda X: X.astype("f4")])
def test_single_nan_in_a_large_matrix(shape, convert_input):
    features, y = simulate(*shape)
    model = Classifier().fit(features[:200], y[:200])
    features[17, 5] = np.nan
    for call in (lambda X: Classifier().fit(X, y), model.predict, model.sparsify().predict):
        with pytest.raises(ValueError, match=r"NaN\. See column 5\."):
            call(convert_input(features))


@pytest.mark.parametrize(("column_scale", "message"), [(1e200, "too large"), (1e-200, "too small")])
@pytest.mark.parametrize("n_features", [3, 700])
def test_out_of_range_values_raise(column_scale, message, n_features):
    features, y = simulate(3000, n_features)
    features[:, 1] *= column_scale
    with pytest.raises(ValueError, match=f"{message}.*column 1"):
        Classifier(C=np.inf).fit(features, y)


@pytest.mark.parametrize(
    "params",
    [
        {"C": 0},
        {"l1_ratio": 2},
        {"solver": "best"},
        {"tol": -1},
        {"batch_size": 0},
        {"lr": 0},
        {"validation_fraction": 1},
        {"class_weight": {0: -1}},
        {"class_weight": {"0": 2}},
    ],
)
def test_invalid_parameter_error_names_the_parameter(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        Classifier(**params).fit(X, Y)


@pytest.mark.parametrize("device", ["cuda:99", "mps", "abacus", torch.device("meta")])
def test_unavailable_device_error_lists_available_devices(device):
    with pytest.raises(ValueError, match=f"device='{device}'.*one of: cpu"):
        Classifier(device=device).fit(X, Y)


def test_id_column_as_target():
    with pytest.raises(ValueError, match=r"20,000 classes in 20,000 rows.*ID column"):
        Classifier().fit(np.zeros((20_000, 1)), np.arange(20_000))


@pytest.mark.parametrize(("n_rows", "n_classes"), [(100, 2), (100_000, 2), (100_000, 4)])
@pytest.mark.parametrize("input_type", ["bfloat16", "float16", "array", "frame"])
def test_half_precision_input_produces_a_float32_model(input_type, n_rows, n_classes):
    features, y = simulate(n_rows, 15, n_classes)
    half_tensor = torch.tensor(features).to(
        torch.bfloat16 if input_type == "bfloat16" else torch.float16
    )
    convert_input = {"array": np.asarray, "frame": lambda X: pd.DataFrame(X.numpy())}.get(
        input_type, torch.clone
    )
    model, float64_model = (
        Classifier().fit(convert_input(half_tensor), y),
        Classifier().fit(half_tensor.double(), y),
    )
    probabilities = np.asarray(model.predict_proba(convert_input(half_tensor)))
    assert model.coef_.dtype == probabilities.dtype == np.float32
    assert_allclose(probabilities, float64_model.predict_proba(half_tensor.double()), atol=5e-3)


def test_nan_in_validation_rows_raises():
    features, y = simulate(10, 2)
    for row_index in range(10):
        invalid_features = features.copy()
        invalid_features[row_index, 1] = np.nan
        with pytest.raises(ValueError, match=r"NaN\. See column 1"):
            Classifier(validation_fraction=0.5, random_state=0).fit(invalid_features, y)
