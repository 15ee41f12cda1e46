"""Look for misses, false proofs and needless warnings on random problems.

    python benchmarks/sweep.py FIRST_SEED LAST_SEED

The reference solver from the tests polishes each fit. A fit misses if that lowers its objective by
more than 1e-6, relatively (1e-5 in float32), and its proof is false if it lowers it by more than
`optimality_gap_` allows.
"""

import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from skl_torch_logreg import TorchLogisticClassifier, TorchOrdinalClassifier

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from random_problems import make_random_problem
from reference_solver import estimate_relative_gap


def random_model(seed, X, y, params):
    """Draw the rest of the model: the family, bounds, factors and a warm start."""
    rng, d = np.random.default_rng([seed, 1]), X.shape[1]
    if y.max() == 1 and d <= 200 and rng.random() < 0.15:
        return TorchLogisticClassifier(**{**params, "C": np.inf}, firth=True)
    if rng.random() < 0.2:
        lower = np.where(rng.random(d) < 0.5, -np.inf, rng.normal(size=d).clip(None, 0))
        params["bounds"] = [(0, None), (-1, 1), (lower, None)][rng.integers(3)]
    if rng.random() < 0.2:
        params["penalty_factor"] = rng.choice([0, 0.1, 1, 10], d, p=[0.1, 0.2, 0.5, 0.2])
    params["warm_start"] = bool(rng.random() < 0.2)
    if y.max() > 1 and rng.random() < 0.3:
        del params["fit_intercept"]
        return TorchOrdinalClassifier(**params)
    return TorchLogisticClassifier(**params)


def timed_fit(model, X, y, weights):
    """The seconds, and the name of the first warning if there is one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if model.warm_start:  # from another penalty and other weights
            C = model.C
            model.set_params(C=min(C, 100) / 10).fit(X, y).set_params(C=C)
            caught.clear()
        started = time.perf_counter()
        model.fit(X, y, weights)
    return time.perf_counter() - started, caught[0].category.__name__ if caught else None


def outcome(seed):
    X, y, weights, params, label = make_random_problem(seed)
    model = random_model(seed, X, y, params)
    seconds, warning = timed_fit(model, X, y, weights)
    gap = 0.0 if warning == "SeparationWarning" else estimate_relative_gap(model, X, y, weights)
    result = warning or ("optimum" if gap <= (1e-5 if X.dtype == np.float32 else 1e-6) else "MISS")
    if gap > model.optimality_gap_ + 1e-10:
        result = "FALSE PROOF"
    if result not in ("optimum", "SeparationWarning") or seconds > 10:
        extras = sorted(params.keys() & {"bounds", "penalty_factor"})
        extras += ["firth"] * getattr(model, "firth", False)
        print(
            f"{seed} {result} gap {gap:.0e} proved {model.optimality_gap_:.0e} {seconds:.1f}s",
            f"{label} {type(model).__name__} {extras} warm={model.warm_start}",
            flush=True,
        )
    return result


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    print(dict(Counter(map(outcome, range(first, last + 1)))))
