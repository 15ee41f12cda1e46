"""X as a list of row shards, compared with the concatenated X and with a reference solver."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from mock_gpu import install_mock_gpu
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate, simulate_ordinal
from reference_solver import estimate_relative_gap
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.base import clone
from torch.utils.data import DataLoader, TensorDataset

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchLogisticClassifierCV, TorchOrdinalClassifier
from skl_torch_logreg.operators import dense, placement, row_shards

BOUNDARIES = [0, 150, 151, 151, 160, 200, 600]  # the first, fourth and last shards are empty
METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")


@pytest.fixture
def blockwise(monkeypatch, set_options, torch_solver):
    """Treats a small X as a large one: never copied whole, in blocks that span several shards."""
    set_options(max_small_entries=0)
    monkeypatch.setattr(placement, "MAX_SCRATCH_ENTRIES", 0)
    monkeypatch.setattr(row_shards, "MAX_SCRATCH_ENTRIES", 300)
    for module in (dense, row_shards):
        monkeypatch.setattr(module, "MAX_COPIED_ENTRIES", 1200)
    set_options(min_aligned_block_entries=600)
    set_options(cpu_block_bytes=12_000)


@pytest.fixture(params=["cpu", "cuda", "cuda shards"])
def split_on_device(request):
    """Yields the `device` parameter, and a function that splits X into shards."""
    if request.param == "cpu":
        yield "cpu", split_rows
        return
    with install_mock_gpu():
        if request.param == "cuda":
            yield "cuda", split_rows
        else:
            yield "auto", lambda X: [torch.tensor(part).to("cuda") for part in split_rows(X)]


def split_rows(values):
    return [part.copy() for part in np.split(values, BOUNDARIES)]


def assert_same_model(model, expected, atol=1e-6):
    assert model.coef_.dtype == expected.coef_.dtype
    assert_allclose(model.coef_, expected.coef_, atol=atol)


@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        (Classifier(class_weight="balanced"), 2),
        (Classifier(alpha=20, l1_ratio=1.0), 2),
        (Classifier(alpha=0), 3),
        (Classifier(alpha=20, l1_ratio=0.5), 3),
        (Classifier(bounds=(0, 0.3)), 2),
        (Classifier(alpha=0, firth=True), 2),
        (TorchOrdinalClassifier(), 4),
        (Classifier(alpha=20, l1_ratio=1.0, feature_groups=list("aabbcc"), prior_coef={1: 0.5}), 2),
    ],
    ids=[
        "ridge",
        "lasso",
        "multinomial",
        "elastic net",
        "bounds",
        "firth",
        "ordinal",
        "groups and prior",
    ],
)
def test_weighted_fit_matches_the_concatenated_fit(blockwise, split_on_device, model, class_count):
    device, split_X = split_on_device
    X, y = simulate_ordinal(600, 6) if class_count == 4 else simulate(600, 6, class_count)
    X[:, 1] += 1e6
    weights = np.random.default_rng(1).exponential(size=600)
    weights[150:200] = 0  # three whole shards
    model = clone(model).set_params(tol=1e-6, device="cpu")
    expected = clone(model).fit(X, y, weights)
    model.set_params(device=device).fit(split_X(X), split_rows(y), split_rows(weights))
    assert (model.device_ == "cpu") == (device == "cpu")
    assert_same_model(model, expected, atol=1e-5)
    probabilities = np.asarray(model.predict_proba(split_X(X)))
    assert_allclose(probabilities, expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("is_blockwise", [False, True])
@pytest.mark.parametrize(("feature_count", "l1_ratio"), [(6, 0.0), (40, 1.0)])
def test_fit_reaches_the_reference_optimum(request, is_blockwise, feature_count, l1_ratio):
    if is_blockwise:
        request.getfixturevalue("blockwise")
    X, y = simulate(600, feature_count)
    model = Classifier(alpha=10, l1_ratio=l1_ratio).fit(tuple(split_rows(X)), y)
    assert estimate_relative_gap(model, X, y) <= 1e-6


def test_wide_ridge_fit(blockwise):
    X, y = simulate(60, 2000)
    model = Classifier(tol=1e-7)
    assert_same_model(clone(model).fit(np.split(X, [7, 40]), y), model.fit(X, y))


def test_one_hot_shards_are_compressed():
    rng = np.random.default_rng(0)
    X, y = np.eye(100)[rng.integers(100, size=12_000)], rng.integers(2, size=12_000)
    shards = np.split(X, [1, 5000])
    compressed = placement.compress_to_csr(row_shards.RowShards(list(map(torch.tensor, shards))))
    assert_array_equal(compressed.toarray(), X)
    model = Classifier(bounds=(-9, 9), tol=1e-7)  # bounds select the torch solver
    assert_same_model(clone(model).fit([part - 0.5 for part in shards], y), model.fit(X, y), 1e-5)


def test_proportions_as_shards_or_as_a_list_of_rows(blockwise):
    X = simulate(600, 6)[0]
    proportions = softmax(X[:, :3], axis=1)
    model = Classifier(target_type="proportions", tol=1e-7)
    expected = clone(model).fit(X, proportions)
    for y in (split_rows(proportions), list(proportions)):
        assert_same_model(model.fit(split_rows(X), y), expected)
        assert model.score(split_rows(X), y) == pytest.approx(expected.score(X, proportions))


@pytest.mark.parametrize(
    "dtypes",
    [
        [torch.float16],
        [torch.bfloat16],
        [torch.bfloat16, torch.float32, torch.float16],
        [torch.float32, torch.float64, torch.int32],
    ],
)
def test_shard_dtypes(blockwise, dtypes):
    X, y = simulate(600, 6, 3)
    parts = torch.tensor(3 * X).split(100)
    shards = [part.to(dtypes[index % len(dtypes)]) for index, part in enumerate(parts)]
    assert_same_model(Classifier().fit(shards, y), Classifier().fit(torch.cat(shards), y), 1e-3)


def test_memory_maps_in_either_order(blockwise, tmp_path):
    X, y = simulate(600, 6)
    for index, part in enumerate(np.split(X, 3)):
        np.save(tmp_path / f"{index}.npy", np.asarray(part, order="CFC"[index]))
    shards = [np.load(tmp_path / f"{index}.npy", mmap_mode="r") for index in range(3)]
    assert estimate_relative_gap(Classifier().fit(shards, y), X, y) <= 1e-6


@pytest.mark.parametrize(
    "index",
    [
        *(slice(None), slice(150, 151), slice(149, 900), slice(3, None, 7), slice(1, 590, 50)),
        torch.tensor([599, 0, 150, 150, 151]),
    ],
)
def test_row_selection_matches_tensor_indexing(blockwise, index):
    X = torch.arange(3600.0).view(600, 6)
    rows = row_shards.RowShards([part for part in X.tensor_split(BOUNDARIES) if len(part)])
    assert torch.equal(rows[index].to(X.device), X[index])


@pytest.mark.parametrize("merged_entries", [1, 1000, 10_000])
def test_predictions_are_one_result(set_options, merged_entries):
    set_options(merged_shard_entries=merged_entries)
    X, y = simulate(600, 6, 3)
    model, shards = Classifier().fit(X, y), split_rows(X)
    for method in METHODS:
        expected = getattr(model, method)(X)
        assert_allclose(getattr(model, method)(shards), expected)
        tensor_result = getattr(model, method)([torch.tensor(part) for part in shards])
        assert_allclose(tensor_result.numpy(), expected)
        assert_allclose(getattr(model, method)([X[:9], torch.tensor(X[9:])]), expected)
    assert model.score(shards, split_rows(y), split_rows(y + 1.0)) == model.score(X, y, y + 1.0)


def test_predicting_on_shards_imports_neither_torch_nor_numba():
    X, y = simulate(600, 6)
    model = Classifier().fit(X, y)
    script = (
        "import pickle, sys; model, X, y = pickle.load(sys.stdin.buffer); "
        "print(model.score(X, y)); assert not sys.modules.keys() & {'torch', 'numba'}"
    )
    arguments = pickle.dumps((model, split_rows(X), split_rows(y)))
    output = subprocess.check_output([sys.executable, "-c", script], input=arguments)
    assert float(output) == model.score(X, y)


def test_lists_of_rows_are_not_shards():
    X, y = simulate(50, 3)
    for rows in (list(X), X.tolist()):
        assert_array_equal(Classifier().fit(rows, list(y)).coef_, Classifier().fit(X, y).coef_)


def test_data_frame_shards_must_have_the_same_names():
    X, y = simulate(600, 3)
    frame = pd.DataFrame(X, columns=list("abc"))
    assert Classifier().fit([frame[:9], frame[9:]], y).feature_names_in_.tolist() == list("abc")
    with pytest.raises(ValueError, match="feature names should match"):
        Classifier().fit([frame[:9], frame[9:][list("cba")]], y)


@pytest.mark.parametrize(
    ("create_arguments", "message"),
    [
        (lambda X, y: ([X[:9], X[9:, :2]], y), "Shard 1 of X has 2 columns, but shard 0 has 3"),
        (lambda X, y: ([X[:-1], X[-1]], y), "Shard 1 of X must be a 2-D"),
        (lambda X, y: ([X[:9], None], y), "Shard 1 of X must be a 2-D"),
        (lambda X, y: ([X[:9], None], [y[:9], y[9:]]), "Shard 1 of X must be a 2-D"),
        (lambda X, y: ([X[:9], X[9:] * [1, 1, np.nan]], y), "NaN. See column 2"),
        (lambda X, y: ([X[:0], X[:0]], y[:0]), "0 samples"),
        (lambda X, y: ([X[:9], X[9:]], [y[:8], y[8:]]), "9 rows, but shard 0 of y has 8"),
        (lambda X, y: ([X[:9], X[9:]], y, [y]), "2 shards, but sample_weight has 1"),
        (lambda X, y: ([X[:9], X[9:]], y[1:]), "X has 50 rows and y has 49"),
    ],
)
def test_invalid_shards_raise(blockwise, create_arguments, message):
    X, y = simulate(50, 3)
    model = Classifier().fit(X, y)
    with pytest.raises(ValueError, match=message):
        model.fit(*create_arguments(X, y))
    with pytest.raises(ValueError, match=f"{message}|inconsistent"):
        model.score(*create_arguments(X, y))


def test_sparse_shards_and_mixed_devices_raise():
    X, y = simulate(50, 3)
    with pytest.raises(ValueError, match=r"Shard 1 of X is sparse.*vstack"):
        Classifier().fit([X[:9], csr_array(X[9:])], y)
    with install_mock_gpu(), pytest.raises(ValueError, match="Shard 1 of X is on cuda"):
        Classifier().fit([X[:9], torch.tensor(X[9:]).to("cuda")], y)


@pytest.mark.parametrize("model", [TorchLogisticClassifierCV(), Classifier(multi_class="ovr")])
def test_unsupported_estimators_say_what_to_pass(model):
    X, y = simulate(600, 3, 3)
    with pytest.raises(ValueError, match=r"list of row shards.*np\.concatenate"):
        model.fit(split_rows(X), y)


def test_data_loader_error_says_what_to_pass():
    X, y = simulate(50, 3)
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    loader = DataLoader(dataset, batch_size=16)
    model = Classifier().fit(*zip(*loader, strict=True))
    assert estimate_relative_gap(model, X, y) <= 1e-6
    for invalid_X in (loader, dataset, (batch for batch in loader)):
        for method in (model.fit, model.score, Classifier(multi_class="ovr").fit):
            with pytest.raises(TypeError, match=r"list of row shards.*partial_fit"):
                method(invalid_X, None)
