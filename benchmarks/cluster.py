"""Times a fit on a Dask cluster against the same fit in memory, and against dask-ml.

    python benchmarks/cluster.py [--rows 2000000] [--workers 2] [--no-baseline]

Every contender gets the same cores and data that is already loaded. A fit counts as accurate when
its objective is within a relative 1e-6 of the minimum. dask-ml must be installed to take part.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import dask
import dask.array as da
import numpy as np
import torch
from distributed import Client, LocalCluster, futures_of, get_client, wait
from harness import timed, warm_seconds

from skl_torch_logreg import TorchLogisticClassifier, TorchOrdinalClassifier
from skl_torch_logreg.distributed import measure_traffic

ACCURATE = 1e-6
RIVAL_TOLERANCES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8)


def make_rows(n_rows: int, n_features: int, n_chunks: int) -> tuple[da.Array, da.Array]:
    """Correlated features, and a latent response with logistic noise, made on the workers."""
    rng, lazy_rng = np.random.default_rng(0), da.random.default_rng(0)
    mixing = np.eye(n_features) + 0.5 * rng.normal(size=(n_features, n_features)) / n_features**0.5
    size = -(-n_rows // n_chunks)
    X = lazy_rng.normal(size=(n_rows, n_features), chunks=(size, -1)).map_blocks(np.dot, mixing)
    coef = 2 * rng.normal(size=n_features) / n_features**0.5
    latent = X.map_blocks(np.dot, coef, drop_axis=1, dtype=float)
    return dask.persist(X, latent + lazy_rng.logistic(size=n_rows, chunks=size))


def levels(latent: da.Array, edges: list[float]) -> da.Array:
    y = da.digitize(latent, np.array(edges)).persist()
    wait(y)
    return y


def fetch(array: da.Array) -> np.ndarray:
    """Chunk by chunk. `compute` would join them on one worker, and leave them all there."""
    return np.concatenate([block.compute() for block in array.blocks])


def chunks_by_worker(array: da.Array) -> list[int]:
    holders = get_client().who_has(futures_of(array)).values()
    return sorted(Counter(chain(*holders)).values())


def objective(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    coef = np.ravel(model.coef_)
    return np.logaddexp(0, (1 - 2 * y) * (X @ coef + model.intercept_)).sum() + coef @ coef / 2


def report_traffic(X: da.Array, latent: da.Array) -> None:
    cases = [
        ("binary, L2", TorchLogisticClassifier(), [0.0]),
        ("binary, elastic net", TorchLogisticClassifier(l1_ratio=0.5), [0.0]),
        ("ordinal, 5 levels", TorchOrdinalClassifier(), [-2.0, -0.5, 0.5, 2.0]),
        ("multinomial, 5 classes", TorchLogisticClassifier(), [-2.0, -0.5, 0.5, 2.0]),
    ]
    print(f"{'model':24}{'rounds':>8}{'tasks':>8}{'bytes sent':>14}{'bytes received':>16}")
    for name, model, edges in cases:
        with measure_traffic() as seen:
            model.fit(X, levels(latent, edges))
        print(
            f"{name:24}{seen.rounds:8}{seen.tasks:8}{seen.bytes_sent:14,}{seen.bytes_received:16,}"
        )


def race_rival(X: da.Array, y: da.Array, gap_of: Callable[[Any], float], ours: float) -> None:
    """Each of dask-ml's smooth solvers, at the loosest tolerance that is accurate."""
    from dask_ml.linear_model import LogisticRegression

    for solver in ("lbfgs", "newton", "admm"):
        for tol in RIVAL_TOLERANCES:
            options = {"abstol": tol, "reltol": tol} if solver == "admm" else None
            baseline = LogisticRegression(solver=solver, tol=tol, solver_kwargs=options)
            try:
                with warnings.catch_warnings(action="ignore"):
                    taken, model = timed(partial(baseline.fit, X, y))
            except Exception as error:
                print(f"dask-ml {solver} fails: {type(error).__name__}: {error}")
                break
            gap = gap_of(model)
            print(
                f"dask-ml {solver}, tol={tol:g}: {taken:.2f} s, gap {gap:.1e}"
                f"{'' if gap <= ACCURATE else ' (not accurate)'}, {taken / ours:.1f}x our time"
            )
            if gap <= ACCURATE or taken > 100 * ours:
                break


def race(lazy_X: da.Array, lazy_y: da.Array, with_rival: bool) -> None:
    X, y = fetch(lazy_X), fetch(lazy_y)
    least = objective(TorchLogisticClassifier(tol=1e-8).fit(X, y), X, y)

    def gap_of(model: Any) -> float:
        return objective(model, X, y) / least - 1

    model = TorchLogisticClassifier(device="cpu")
    in_memory = warm_seconds(partial(model.fit, X, y))[0]
    print(f"in memory: {in_memory:.3f} s, gap {gap_of(model):.1e}")
    ours = warm_seconds(partial(model.fit, lazy_X, lazy_y))[0]
    print(f"cluster:   {ours:.3f} s, gap {gap_of(model):.1e}, {ours / in_memory:.2f}x that time")
    print(f"chunks on each worker: {chunks_by_worker(lazy_X)}")
    if with_rival:
        race_rival(lazy_X, lazy_y, gap_of, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--features", type=int, default=100)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2, help="with one core each")
    parser.add_argument("--no-baseline", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.workers)
    with (
        LocalCluster(
            n_workers=args.workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster),
    ):
        X, latent = make_rows(args.rows, args.features, args.chunks)
        print(f"{args.rows:,} x {args.features} in {args.chunks} chunks on {args.workers} workers")
        report_traffic(X, latent)  # which also warms the workers up
        race(X, levels(latent, [0.0]), not args.no_baseline)


if __name__ == "__main__":
    main()
