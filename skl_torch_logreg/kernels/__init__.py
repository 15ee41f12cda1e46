"""Compiled CPU code. Nothing here imports torch, and only `cache` does not import numba."""
