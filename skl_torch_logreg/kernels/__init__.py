"""CPU code that numba can compile. Nothing here imports torch, and only `compilation` numba."""
