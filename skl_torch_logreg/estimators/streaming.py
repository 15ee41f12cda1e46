"""The state that `partial_fit` keeps in an estimator's `_stream`, and its sparse executor.

`_stream` has these keys, of which only the first is always present:

    n_rows           the rows of `fit` and of all the chunks
    restart_row      `row_count` at the last drift alarm
    drift, labels    the statistics of `DriftDetector` and of `update_label_counts`
    descent, net     the state of dense descent, and of the skorch net
    sparse           a `SparseState`, or its dict in a copy or a pickle
    export           the `ExportOptions` that gave `coef_`, as a dict
    schedule_step    the step count that sets sparse descent's learning rate
"""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES  # only sparse X needs numba

import math
import time
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse
from skorch.history import History

from ..lazy_imports import to_host
from ..nn.training import append_epoch, record_batches
from ..problem.dataset import LocalDataset
from ..problem.spec import ModelSpecification
from ..stochastic.drift import DriftDetector
from ..stochastic.settings import MinibatchSettings
from ..stochastic.sparse_state import SparseState
from ..stochastic.sparse_stream import ExportOptions, SparseChunk
from .mirror import DeferredArray

# The state of the descent depends on these, so after a change it restarts from the coefficients.
RESTART_PARAMETERS = "fit_intercept", "intercept_scaling", "solver"


def update_drift_detector(stream: dict[str, Any], minibatches: list[tuple[int, float]]) -> None:
    """On an alarm, restart the schedules of the learning rate, the batch size and the average."""
    detector = DriftDetector(**stream.pop("drift", {})).update(minibatches)
    if detector is not None:
        stream["drift"] = dict(vars(detector))
        return
    stream["restart_row"] = stream["n_rows"]
    if "descent" in stream:
        stream["descent"] = stream["descent"] | {"step_count": 0}
    else:
        stream["schedule_step"] = 0


def fit_sparse_chunk(
    estimator: Any, dataset: LocalDataset, spec: ModelSpecification, settings: MinibatchSettings
) -> None:
    """Train on `dataset`, and leave `coef_` to be computed when it is read."""
    stream, attributes, start_time = estimator._stream, vars(estimator), time.perf_counter()
    dtype = "float32" if dataset.is_float32 else "float64"
    if not issparse(dataset.X):  # a dense chunk in a sparse stream
        dataset.X = csr_array(to_host(dataset.X).astype(dtype))
    chunk, state = SparseChunk(dataset, spec), _get_current_state(estimator)
    if state is None:
        start = estimator._get_dense_parameters() if "coef_" in attributes else None
        state = chunk.create_state(start, stream["n_rows"])
        stream["schedule_step"] = settings.initial_step_count
        stream.pop("descent", None)
    export = ExportOptions(settings.explicit_lr is None, dtype, spec.bounds)
    with chunk.train(state, settings, stream["schedule_step"]) as minibatches:
        stream.update(sparse=state, export=dict(vars(export)))
        stream["schedule_step"] += len(minibatches)
        stream["n_rows"] += dataset.shape[0]
        if settings.explicit_lr is None:
            update_drift_detector(stream, minibatches)
        history = History(getattr(estimator, "history_", ()))
        epoch = append_epoch(history)
        record_batches(history, minibatches, start_time, lists_batches=True)
        attributes.pop("_mirror", None)
        intercept = export.compute_intercept(state)
        create_attributes = estimator._create_fitted_attributes
        attributes.update(
            create_attributes(np.empty((state.output_count, 0)), intercept),
            coef_=DeferredArray(partial(_compute_coef, state, export, estimator._is_ordinal)),
            optimality_gap_=math.nan,
            _checksum=None,
            history_=history,
            n_iter_=np.array([epoch], np.int32),
        )


def _compute_coef(
    state: SparseState, export: ExportOptions, is_flat: bool, columns: NDArray[Any] | None = None
) -> NDArray[Any]:
    coef = export.compute_coef(state, columns)
    return coef[0] if is_flat else coef


def _get_current_state(estimator: Any) -> SparseState | None:
    """None if there is no sparse state, or if the user has changed the model since it was saved."""
    stream, attributes = estimator._stream, vars(estimator)
    if "sparse" not in stream or "coef_" not in attributes:
        return None
    state, export = stream["sparse"], ExportOptions(**stream["export"])
    state = SparseState.from_dict(state) if isinstance(state, dict) else state
    intercept = export.compute_intercept(state)
    if isinstance(attributes["coef_"], DeferredArray):
        expected = estimator._create_fitted_attributes(np.empty((1, 0)), intercept)
        del expected["coef_"]
        is_current = all(np.array_equal(attributes.get(k), v) for k, v in expected.items())
    else:
        model = export.compute_coef(state), intercept
        is_current = all(map(np.array_equal, estimator._get_dense_parameters(), model))
    return state if is_current else None
