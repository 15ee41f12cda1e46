"""The command line: `python -m skl_torch_logreg compile`."""

import argparse
import math
import sys
from importlib import import_module

from tqdm import tqdm

from .kernels import cache
from .kernels.bundles import Bundle
from .options import KernelMode, override_options

_KERNEL_MODULES = "paths", "binary_gradient", "pruning", "active_set", "sparse_descent", "grouped"


def compile_all_kernels() -> None:
    """Raise `OSError` if the cache cannot store them."""
    for name in _KERNEL_MODULES:
        import_module(f".kernels.{name}", __package__)
    tasks = [(bundle, variant) for bundle in Bundle.ALL for variant in bundle.variants]
    total_seconds = sum(bundle.compile_seconds for bundle, _ in tasks)
    bar_format = "Compiling kernels: {l_bar}{bar}| {elapsed}<{remaining}"
    with (
        override_options(kernel_mode=KernelMode.COMPILE),
        tqdm(total=total_seconds, bar_format=bar_format) as bar,
    ):
        for bundle, variant in tasks:
            bundle.request(math.inf, *variant)
            if cache.read_entry(bundle.get_entry_name(variant)) is None:
                raise OSError(f"Cannot write to {cache.get_cache_directory()}.")
            bar.update(bundle.compile_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__package__}")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("compile", help="compile every kernel that is not yet in the cache")
    parser.parse_args()
    try:
        compile_all_kernels()
    except OSError as error:
        sys.exit(f"{error} Set NUMBA_CACHE_DIR to a writable directory.")
    print(f"The kernels are in {cache.get_cache_directory()}")


if __name__ == "__main__":
    main()
