"""Fits on Dask collections, with and without a cluster, compared with in-memory fits."""

import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate
from scipy.sparse import csr_array, random_array
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning
from sklearn.linear_model import LogisticRegression
from skorch.callbacks import Callback

from skl_torch_logreg import TorchLogisticClassifier, TorchOrdinalClassifier
from skl_torch_logreg.exceptions import SeparationWarning

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")
distributed = pytest.importorskip("distributed")

from skl_torch_logreg.distributed import (  # noqa: E402
    measure_traffic,
    schedulers,
)

UNEVEN_CHUNK_SIZES = (0, 150, 1, 0, 49, 400, 0)
STRICT_TOLERANCE = {"tol": 1e-8}


@pytest.fixture(scope="module")
def cluster():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(params=["cluster", "local"])
def dask_backend(request):
    if request.param == "cluster":
        yield request.getfixturevalue("cluster")
    else:
        with dask.config.set(scheduler="threads"):
            yield None


def make_problem(class_count=2, row_count=600, feature_count=6):
    """Return X and y sorted by class, so that most chunks lack some class."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count))
    latent = X @ rng.normal(size=feature_count) / feature_count**0.5 + rng.logistic(size=row_count)
    y = np.digitize(latent, np.quantile(latent, np.arange(1, class_count) / class_count))
    order = y.argsort(kind="stable")
    return X[order], y[order]


def to_dask_array(X, chunk_sizes=UNEVEN_CHUNK_SIZES):
    return da.from_array(X, chunks=(chunk_sizes, -1), asarray=False)


def assert_same_model(model, expected, atol=1e-6):
    assert_array_equal(model.classes_, expected.classes_)
    assert model.coef_.dtype == expected.coef_.dtype
    assert_allclose(model.coef_, expected.coef_, atol=atol)
    bias_attribute = "thresholds_" if hasattr(expected, "thresholds_") else "intercept_"
    assert_allclose(getattr(model, bias_attribute), getattr(expected, bias_attribute), atol=atol)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def get_worker_keys(client):
    return {key for keys in client.has_what().values() for key in keys}


class AfterFirstEpoch(Callback):
    def __init__(self, action):
        self.action = action

    def on_epoch_end(self, net, **_):
        if len(net.history) == 1:
            self.action()


@pytest.mark.parametrize("class_count", [2, 4])
def test_matches_scikit_learn(dask_backend, class_count):
    X, y = make_problem(class_count)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    model = TorchLogisticClassifier(**STRICT_TOLERANCE).fit(
        to_dask_array(X), da.from_array(y, chunks=77)
    )
    assert_same_model(model, expected)


@pytest.mark.parametrize(
    ("model", "class_count", "container"),
    [
        (TorchLogisticClassifier(class_weight="balanced"), 2, csr_array),
        (TorchLogisticClassifier(C=0.05, l1_ratio=0.5), 2, np.asarray),
        (TorchLogisticClassifier(C=0.05, l1_ratio=0.5), 3, csr_array),
        (TorchLogisticClassifier(class_weight={0: 0, 1: 1, 2: 2}), 3, np.asarray),
        (TorchLogisticClassifier(C=np.inf, firth=True), 2, csr_array),
        (TorchLogisticClassifier(bounds=(0, 0.3)), 2, np.asarray),
        (TorchOrdinalClassifier(), 4, csr_array),
        (TorchOrdinalClassifier(C=0.05, l1_ratio=1.0), 4, np.asarray),
        (
            TorchLogisticClassifier(C=0.05, l1_ratio=1.0, feature_groups={0: "a", 2: "a"}),
            3,
            csr_array,
        ),
        (TorchLogisticClassifier(C=0.05, prior_coef={0: 1.0, 2: -0.5}), 2, np.asarray),
    ],
    ids=[
        "l2",
        "elastic net",
        "multinomial elastic net",
        "absent class",
        "firth",
        "bounds",
        "ordinal",
        "ordinal l1",
        "groups",
        "prior",
    ],
)
def test_weighted_fit_matches_in_memory_fit(cluster, model, class_count, container):
    X, y = make_problem(class_count)
    X = container(X * (abs(X) > 0.5))
    sample_weight = np.random.default_rng(1).exponential(size=len(y))
    sample_weight[150:200] = 0  # two whole chunks
    model = clone(model).set_params(**STRICT_TOLERANCE)
    expected = clone(model).fit(X, y, sample_weight)
    assert_same_model(
        model.fit(to_dask_array(X), y, da.from_array(sample_weight, chunks=250)), expected
    )


@pytest.mark.parametrize(
    ("class_count", "row_count", "feature_count", "l1_ratio", "dtype"),
    [
        (2, 60_000, 20, 0.0, np.float64),
        (2, 20_000, 120, 1.0, np.float64),
        (12, 3000, 80, 0.0, np.float64),
        (3, 40_000, 40, 0.0, np.float32),
    ],
    ids=["sampled hessian", "working set", "class blocks", "float32 logits"],
)
def test_solvers_for_larger_problems(
    cluster, class_count, row_count, feature_count, l1_ratio, dtype
):
    X, y = make_problem(class_count, row_count, feature_count)
    X = X.astype(dtype)
    model = TorchLogisticClassifier(C=0.01, l1_ratio=l1_ratio, tol=1e-6)
    expected = clone(model).fit(X, y)
    chunk_sizes = (1, row_count // 4 - 1, 0, 3 * row_count // 4)
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 GB"}):
        assert_same_model(model.fit(to_dask_array(X, chunk_sizes), y), expected, atol=1e-4)


def test_empty_sparse_columns_are_not_transferred(cluster):
    X = random_array((600, 200_000), density=2e-5, rng=0, format="csr")
    y = make_problem()[1]
    with measure_traffic() as traffic:
        model = TorchLogisticClassifier(**STRICT_TOLERANCE).fit(to_dask_array(X), y)
    assert_same_model(model, TorchLogisticClassifier(**STRICT_TOLERANCE).fit(X, y))
    assert traffic.bytes_received / traffic.rounds < X.shape[1]


def test_chunks_of_the_sparse_package(dask_backend):
    sparse = pytest.importorskip("sparse")
    X, y = make_problem()
    dask_input = da.from_array(X, chunks=(200, 4)).map_blocks(sparse.COO)
    model = TorchLogisticClassifier(**STRICT_TOLERANCE)
    assert_same_model(clone(model).fit(dask_input, y), model.fit(X, y))


@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_chunks_along_the_columns(dask_backend, container):
    X, y = make_problem(3)
    dask_input = da.from_array(container(X), chunks=(UNEVEN_CHUNK_SIZES, 4), asarray=False)
    model = TorchLogisticClassifier(**STRICT_TOLERANCE).fit(dask_input, y)
    assert_same_model(model, clone(model).fit(X, y))
    assert_allclose(model.predict_proba(dask_input).compute(), model.predict_proba(X))


def test_unknown_chunk_sizes(dask_backend):
    X, y = make_problem()
    row_mask = X[:, 0] > 0
    dask_X = to_dask_array(X, 100)[da.from_array(row_mask, chunks=100)]
    dask_y = da.from_array(y, chunks=250)[da.from_array(row_mask, chunks=250)]
    model = TorchLogisticClassifier(**STRICT_TOLERANCE).fit(dask_X, dask_y, sample_weight=2.0)
    assert_same_model(model, clone(model).fit(X[row_mask], y[row_mask], sample_weight=2.0))
    assert_array_equal(model.predict(dask_X).compute(), model.predict(X[row_mask]))


def test_an_offset_changes_only_the_intercept(cluster):
    X, y = make_problem()
    model = TorchLogisticClassifier(**STRICT_TOLERANCE)
    assert_allclose(
        clone(model).fit(to_dask_array(X + 1e8), y).coef_, model.fit(X, y).coef_, atol=1e-6
    )


def make_frame():
    X, y = make_problem(3)
    frame = pd.DataFrame(X[:, :2], columns=["age", "dose"])
    frame = frame.assign(smokes=X[:, 2] > 0, visits=(3 * X[:, 3]).astype(int), weight=abs(X[:, 4]))
    return frame.assign(grade=np.array(["low", "mid", "high"])[y])


FEATURE_NAMES = ["age", "dose", "smokes", "visits"]


def test_frames_with_string_labels_and_an_empty_partition(dask_backend):
    frame = make_frame()
    dask_input = dd.from_pandas(frame.assign(row=frame.index), npartitions=6)
    dask_input, frame = dask_input[dask_input.row >= 120], frame[120:]
    model = TorchLogisticClassifier(**STRICT_TOLERANCE).fit(
        dask_input[FEATURE_NAMES], dask_input.grade, dask_input.weight
    )
    assert_same_model(model, clone(model).fit(frame[FEATURE_NAMES], frame.grade, frame.weight))
    assert model.feature_names_in_.tolist() == FEATURE_NAMES
    for method in ("predict", "predict_proba"):
        result, expected = (getattr(model, method)(X[FEATURE_NAMES]) for X in (dask_input, frame))
        assert isinstance(result, da.Array)
        assert result.shape[1:] == expected.shape[1:]
        assert result.compute().tolist() == pytest.approx(expected)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(dask_input[FEATURE_NAMES[::-1]])


def test_ordered_categorical_defines_the_level_order(cluster):
    frame = make_frame().astype(
        {"grade": pd.CategoricalDtype(["low", "mid", "high"], ordered=True)}
    )
    dask_input = dd.from_pandas(frame, npartitions=4)
    model = TorchOrdinalClassifier(**STRICT_TOLERANCE).fit(
        dask_input[FEATURE_NAMES], dask_input.grade
    )
    assert model.order_.tolist() == ["low", "mid", "high"]
    assert_same_model(model, clone(model).fit(frame[FEATURE_NAMES], frame.grade))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("model", "class_count"),
    [(TorchLogisticClassifier(), 2), (TorchLogisticClassifier(), 3), (TorchOrdinalClassifier(), 3)],
)
def test_predictions_match_in_memory_predictions(cluster, model, class_count, dtype):
    X, y = make_problem(class_count)
    X = X.astype(dtype)
    model = clone(model).fit(X, 10 * y)
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        result, expected = getattr(model, method)(to_dask_array(X)), getattr(model, method)(X)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert_allclose(result.compute(), expected, atol=1e-5)
    assert model.score(to_dask_array(X), da.from_array(10 * y)) == model.score(X, 10 * y)


def test_predictions_are_lazy_and_unaffected_by_a_refit(cluster):
    X, y = make_problem()
    model = TorchLogisticClassifier().fit(X, y)
    lazy_probabilities, expected = model.predict_proba(to_dask_array(X)), model.predict_proba(X)
    invalid_prediction = model.predict(to_dask_array(X) * np.nan)
    model.fit(X, 1 - y)
    assert_allclose(lazy_probabilities.compute(), expected)
    with pytest.raises(ValueError, match="NaN"):
        invalid_prediction.compute()


def test_invalid_column_error_names_the_column(dask_backend):
    frame = make_frame()
    frame.loc[555, "dose"] = np.nan
    dask_input = dd.from_pandas(frame, npartitions=4)
    with pytest.raises(ValueError, match=r"NaN.*'dose'"):
        TorchLogisticClassifier().fit(dask_input[FEATURE_NAMES], dask_input.grade)
    with pytest.raises(ValueError, match="'grade' of X is not numeric"):
        TorchLogisticClassifier().fit(dask_input[["age", "grade"]], dask_input.smokes)


@pytest.mark.parametrize(
    ("make_invalid_args", "message"),
    [
        (lambda X, y: (X, y[1:]), "X has 600 rows and y has 599"),
        (lambda X, y: (X, y, y[1:]), "sample_weight has 599"),
        (lambda X, y: (X, y, y - 0.5), "Negative"),
        (lambda X, y: (X, y, 0 * y), "weights are zero"),
        (lambda X, y: (X, None), "requires y"),
        (lambda X, y: (X, 0 * y), "only one class"),
        (lambda X, y: (X, X[:, 0]), "continuous"),
        (lambda X, y: (X, da.where(y, np.nan, 1.0)), "NaN"),
        (lambda X, y: (X, X), "1d array"),
        (lambda X, y: (X[:, 0], y), "2D"),
        (lambda X, y: (X[:0], y[:0]), "0 samples"),
        (lambda X, y: (X[:, X[0] > 0], y), "number of columns"),
    ],
)
def test_invalid_input_raises(cluster, make_invalid_args, message):
    X, y = make_problem()
    with pytest.raises(ValueError, match=message):
        TorchLogisticClassifier().fit(
            *make_invalid_args(to_dask_array(X, 200), da.from_array(y, chunks=250))
        )


def test_a_column_vector_warns(cluster):
    X, y = make_problem()
    with pytest.warns(DataConversionWarning):
        model = TorchLogisticClassifier(**STRICT_TOLERANCE).fit(
            to_dask_array(X), to_dask_array(y[:, None])
        )
    assert_same_model(model, clone(model).fit(X, y))


def test_separation_is_reported(cluster):
    X, y = make_problem()
    X[:, 2] = y
    with pytest.warns(SeparationWarning, match="x2"):
        TorchLogisticClassifier(C=np.inf).fit(to_dask_array(X), y)


def make_lazy_problem(row_count, chunk_count):
    """Return X and y as Dask arrays that the workers generate."""
    rng, chunk_size = da.random.default_rng(0), row_count // chunk_count
    X = rng.normal(size=(row_count, 10), chunks=(chunk_size, -1))
    return X, X[:, 0] + rng.logistic(size=row_count, chunks=chunk_size) > 0


def test_only_parameters_are_transferred(cluster):
    X, y = dask.persist(*make_lazy_problem(400_000, 20))
    distributed.wait([X, y])

    def get_received_bytes(dask_worker):
        return sum(entry["total"] for entry in dask_worker.transfer_incoming_log)

    initial_bytes = sum(cluster.run(get_received_bytes).values())
    with measure_traffic() as traffic:
        TorchLogisticClassifier().fit(X, y)
    assert traffic.tasks <= 2 * traffic.rounds <= 80
    assert traffic.bytes_sent + traffic.bytes_received < 4000 * traffic.tasks
    # Less than one chunk.
    assert sum(cluster.run(get_received_bytes).values()) - initial_bytes < X.nbytes / 20


def test_many_groups_are_reduced_on_the_workers(cluster, monkeypatch):
    X, y = make_problem()
    create_scheduler = partial(schedulers.ClusterScheduler, max_group_bytes=1, fan_in=3)
    monkeypatch.setattr(schedulers, "ClusterScheduler", create_scheduler)
    with measure_traffic() as traffic:
        model = TorchLogisticClassifier(**STRICT_TOLERANCE).fit(to_dask_array(X, 60), y)
    assert traffic.tasks > 12 * traffic.rounds
    assert_same_model(model, clone(model).fit(X, y))


def test_fit_releases_worker_keys(cluster):
    X, y = make_lazy_problem(4000, 4)
    initial_keys = get_worker_keys(cluster)
    model = TorchLogisticClassifier().fit(X, y)
    assert wait_until(lambda: get_worker_keys(cluster) <= initial_keys)
    assert b"distributed" not in pickle.dumps(model)


def test_keyboard_interrupt_during_a_round(cluster, monkeypatch):
    X, y = make_lazy_problem(4000, 4)
    initial_keys = get_worker_keys(cluster)

    gather = cluster.gather

    def gather_or_interrupt(futures):
        if traffic.rounds == 4:
            raise KeyboardInterrupt
        return gather(futures)

    monkeypatch.setattr(cluster, "gather", gather_or_interrupt)
    model = TorchLogisticClassifier()
    with measure_traffic() as traffic, pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    monkeypatch.undo()
    assert not hasattr(model, "coef_")
    assert wait_until(lambda: get_worker_keys(cluster) <= initial_keys)


def test_fit_recovers_from_a_killed_worker(cluster):
    X, y = dask.persist(*make_lazy_problem(80_000, 8))
    sample_weight = np.random.default_rng(0).exponential(size=80_000)
    expected = TorchLogisticClassifier(**STRICT_TOLERANCE).fit(X, y, sample_weight)
    killed_workers = []

    def kill_worker():
        keys_by_worker = cluster.has_what().items()
        worker_address = next(
            address
            for address, keys in keys_by_worker
            if any("read_group" in key[0] for key in keys)
        )
        cluster.run(os._exit, 1, workers=[worker_address], on_error="ignore")
        killed_workers.append(worker_address)

    model = TorchLogisticClassifier(
        **STRICT_TOLERANCE, callbacks=[AfterFirstEpoch(kill_worker)]
    ).fit(X, y, sample_weight)
    assert killed_workers[0] not in cluster.nthreads()
    assert model.n_iter_ == expected.n_iter_ > 1
    assert_same_model(model, expected, atol=1e-12)


def test_threads_leave_the_dask_configuration_unchanged():
    X, y = simulate(200, 3)
    with (
        distributed.Client(processes=False, n_workers=1, dashboard_address=None),
        ThreadPoolExecutor(4) as pool,
    ):
        expected = dask.config.get("distributed.admin.large-graph-warning-threshold")
        list(pool.map(lambda _: TorchLogisticClassifier().fit(da.from_array(X, 100), y), range(8)))
        assert dask.config.get("distributed.admin.large-graph-warning-threshold") == expected
