"""Times skglm and adelie on the files that groups.py has written, and prints the results as JSON.

It runs in an interpreter that has those libraries, and does not import this package.
"""

import json
import os
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import issparse, load_npz
from scipy.special import logsumexp
from threadpoolctl import threadpool_limits

_MAX_GAP = 1e-6
_TIMEOUT = 10.0  # seconds for one fit or path


def compute_objective(X, y, groups, alpha, coef, intercept):
    logits = X @ coef.T + intercept
    logits = np.pad(logits, ((0, 0), (1, 0))) if len(coef) == 1 else logits
    loss = (logsumexp(logits, 1) - logits[np.arange(len(y)), y]).sum()
    return loss + alpha * np.sqrt(np.bincount(groups) * np.bincount(groups, (coef**2).sum(0))).sum()


def fit_skglm(X, y, groups, alphas, tol):
    """skglm's other solver for groups, `GroupBCD`, is slower on the logistic loss."""
    from skglm import datafits, penalties, solvers

    sizes = np.bincount(groups)
    structure = (
        np.append(0, sizes.cumsum()).astype(np.int32),
        np.arange(len(groups), dtype=np.int32),
    )
    penalty = penalties.WeightedGroupL2(alphas[0] / len(y), np.sqrt(sizes), *structure)
    solver = solvers.GroupProxNewton(tol=tol, fit_intercept=True, max_iter=100)
    params = solver.solve(X, 2.0 * y - 1, datafits.LogisticGroup(*structure), penalty)[0]
    return [(params[None, :-1], params[-1:])]


def fit_adelie(thread_count, X, y, groups, alphas, tol, weights=None):
    """adelie divides the loss by the total weight, and a multinomial one by the class count."""
    import adelie

    class_count, sizes = y.max() + 1, np.bincount(groups)
    weights = np.ones(len(y)) if weights is None else weights
    is_binary = class_count == 2
    if is_binary:
        family = adelie.glm.binomial(y.astype(float), weights=weights / weights.sum())
    else:
        family = adelie.glm.multinomial(np.eye(class_count)[y], weights=weights / weights.sum())
    matrix = adelie.matrix.sparse if issparse(X) else adelie.matrix.dense
    state = adelie.grpnet(
        matrix(X, n_threads=thread_count),
        family,
        groups=sizes.cumsum() - sizes,
        penalty=np.sqrt(sizes),
        lmda_path=alphas / weights.sum() / (1 if is_binary else class_count),
        tol=tol,
        irls_tol=tol,
        early_exit=False,
        progress_bar=False,
        n_threads=thread_count,
    )
    coefs = state.betas.toarray().reshape(len(state.lmdas), len(groups), -1).transpose(0, 2, 1)
    return list(zip(coefs, state.intercepts, strict=True))


def measure_seconds(action):
    times = []
    while sum(times) < 2 and len(times) < 5:
        start_time = time.perf_counter()
        action()
        times.append(time.perf_counter() - start_time)
    return float(np.median(times))


def find_tolerance(fit, X, y, groups, alphas, minima):
    """The loosest tolerance, to a factor of 3, at which every objective is near its minimum."""

    def is_accurate(tol):
        models = fit(X, y, groups, alphas, tol)
        values = [compute_objective(X, y, groups, a, *m) for a, m in zip(alphas, models)]  # noqa: B905
        return len(values) == len(minima) and (np.divide(values, minima) - 1 <= _MAX_GAP).all()

    is_accurate(0.01)  # imports and compilation are not counted
    for tol in 10.0 ** -np.arange(2, 15):
        start_time = time.perf_counter()
        if is_accurate(tol):
            return (3 * tol if is_accurate(3 * tol) else tol), True
        if time.perf_counter() - start_time > _TIMEOUT:
            break
    return tol, False


def time_skglm(X, y, groups, alpha, minimum):
    if issparse(X) or y.max() > 1:
        return None
    tol, is_accurate = find_tolerance(fit_skglm, X, y, groups, [alpha], [minimum])
    times = []
    for thread_count in {1, os.cpu_count()}:
        with threadpool_limits(thread_count):
            times.append(measure_seconds(partial(fit_skglm, X, y, groups, [alpha], tol)))
    return "skglm", min(times), tol, is_accurate


def time_adelie(X, y, groups, alphas, minima, fold_weights):
    """One path, and then that path and one for each fold, with the faster thread count."""
    tol, is_accurate = find_tolerance(partial(fit_adelie, 1), X, y, groups, alphas, minima)
    fits = [partial(fit_adelie, count, X, y, groups, alphas, tol) for count in {1, os.cpu_count()}]
    path_seconds, fit = min(((measure_seconds(fit), fit) for fit in fits), key=lambda pair: pair[0])
    fold_seconds = measure_seconds(lambda: [fit(weights=weights) for weights in fold_weights])
    return [
        ("adelie", value, tol, is_accurate) for value in (path_seconds, path_seconds + fold_seconds)
    ]


def main():
    warnings.simplefilter("ignore")
    job = np.load(Path(sys.argv[1], "job.npz"))
    X = np.asfortranarray(job["X"]) if "X" in job else load_npz(Path(sys.argv[1], "X.npz"))
    data, alphas, minima = (X, job["y"], job["groups"]), job["alphas"], job["minima"]
    single = time_skglm(*data, alphas[job["single_index"]], minima[job["single_index"]])
    print(json.dumps([single, *time_adelie(*data, alphas, minima, job["fold_weights"])]))


if __name__ == "__main__":
    main()
