"""The relative errors of `fit_differentiable` at its default `tol`, on random extreme problems.

The reference, from the tests, is Newton's method with exact solves in float64.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from harness import print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from reference_gradients import ERROR_NAMES, compute_errors


def summarize_errors(name, results):
    errors = np.array([result[name] for result in results])
    quantiles = (f"{value:.0e}" for value in np.quantile(errors, [0.5, 0.99, 1]))
    return name, *quantiles, errors.argmax()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=600, help="the number of seeds")
    results = [compute_errors(seed) for seed in range(parser.parse_args().count)]
    print_table(
        ["Error of", "Median", "99th percentile", "Maximum", "Seed of the maximum"],
        (summarize_errors(name, results) for name in ERROR_NAMES),
    )


if __name__ == "__main__":
    main()
