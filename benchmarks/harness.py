"""Timing and reporting, for all the benchmarks."""

import argparse
import os
import platform
import statistics
import time
from importlib.metadata import version

import torch

from skl_torch_logreg.options import KERNEL_MODE_VARIABLE

_ENOUGH_SECONDS = 0.5
_TOO_SLOW_TO_REPEAT = 5.0


def command_line(description, row_names):
    """A parser that takes the names of the rows to run. Each kernel is compiled on first use."""
    os.environ.setdefault(KERNEL_MODE_VARIABLE, "compile")

    def row(name):
        if name not in row_names:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(row_names)}")
        return name

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", type=row, help=f"any of: {', '.join(row_names)}")
    return parser


def timed(action):
    """The seconds that one call takes, its work on a GPU included, and its result."""
    started = time.perf_counter()
    result = action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def seconds(action):
    """The median time of a call. Call once beforehand if anything has to be compiled."""
    time.sleep(0.2)  # another library's idle threads spin for a while, and would be in the way
    times = [timed(action)[0]]
    while sum(times) < _TOO_SLOW_TO_REPEAT and (len(times) < 3 or sum(times) < _ENOUGH_SECONDS):
        times.append(timed(action)[0])
    return statistics.median(times)


def warm_seconds(action):
    """The median time of the calls after the first, and the first's result."""
    result = action()
    return seconds(action), result


def duration(value):
    unit, size = ("s", 1) if value >= 1 else ("ms", 1e-3) if value >= 1e-3 else ("µs", 1e-6)
    return f"{float(f'{value / size:.3g}'):g} {unit}"


def speed_up(ours, theirs):
    ratio = theirs / ours
    return f"{ratio:.{2 if ratio < 3 else 1}f}x"


def format_ratios(ratios):
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    return f"geometric mean {mean:.1f}x, median {median:.1f}x, worst {min(ratios):.2f}x"


def size_of(X, y):
    return f"{X.shape[0]:,} x {X.shape[1]:,}, {len(set(y.tolist()))} classes"


def print_setting():
    libraries = ("skl-torch-logreg", "torch", "scikit-learn", "numpy")
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads;",
        ", ".join(f"{name} {version(name)}" for name in libraries),
    )


def print_table(header, rows):
    """Print each row of a Markdown table as soon as it has been measured."""
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
        print(f"| {' | '.join(map(str, row))} |", flush=True)
