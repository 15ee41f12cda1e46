"""Dense linear algebra in plain loops, which compile much faster than array expressions do."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import drot
from scipy.linalg.lapack import dpotrs

from .decorators import interpret_as, leaf, subroutine

type Array = NDArray[Any]
type Range = tuple[int, int]  # start, stop

TILE = 3  # a tile's nine sums and six operands fit in sixteen vector registers


@leaf
def fill(vector: Array, value: float) -> None:
    for index in range(len(vector)):
        vector[index] = value


@leaf
@interpret_as(lambda source, target: np.copyto(target[: len(source)], source))
def copy(source: Array, target: Array) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@leaf
def is_equal(left: Array, right: Array) -> bool:
    difference_count = abs(len(left) - len(right))
    for index in range(min(len(left), len(right))):
        difference_count += 0 if left[index] == right[index] else 1
    return difference_count == 0


@leaf
@interpret_as(lambda left, right: left @ right[: len(left)])
def dot(left: Array, right: Array) -> float:
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@leaf
@interpret_as(lambda total, factor, vector: total.__iadd__(factor * vector[: len(total)]))
def add_scaled(total: Array, factor: float, vector: Array) -> None:
    for index in range(len(total)):
        total[index] += factor * vector[index]


@leaf
@interpret_as(lambda *arguments: drot(*arguments, overwrite_x=True, overwrite_y=True))
def rotate(left: Array, right: Array, cosine: float, sine: float) -> None:
    """Apply a Givens rotation to two contiguous vectors, in place."""
    for index in range(len(left)):
        old_left = left[index]
        left[index] = cosine * old_left + sine * right[index]
        right[index] = cosine * right[index] - sine * old_left


@leaf
@interpret_as(lambda vector: vector.argmin())
def find_minimum(vector: Array) -> int:
    """The index of the first smallest entry."""
    best_index = 0
    for index in range(1, len(vector)):
        best_index = index if vector[index] < vector[best_index] else best_index
    return best_index


@subroutine
def allocate_square(size: int) -> Array:
    """Zeros, padded to a whole number of tiles."""
    padded_size = (size + TILE - 1) // TILE * TILE
    matrix = np.empty((padded_size, padded_size))
    for row in range(padded_size):
        fill(matrix[row], 0.0)
    return matrix


@subroutine
def extract_submatrix(matrix: Array, indices: Array) -> Array:
    """The lower triangle in the rows and columns `indices`, padded as by `allocate_square`."""
    submatrix = allocate_square(len(indices))
    for row in range(len(indices)):
        source, target = matrix[indices[row]], submatrix[row]
        for column in range(row + 1):
            target[column] = source[indices[column]]
    return submatrix


@leaf
def add_panel(rows: Array, first: int, length: int, factor: float, out: Array) -> None:
    """out[i, j] += factor * dot(rows[i, :length], rows[j, :length]), for i >= first.

    j runs over the one tile of columns that starts at `first`.
    """
    u, v, w = rows[first], rows[first + 1], rows[first + 2]
    for row in range(first, len(out), TILE):
        a, b, c = rows[row], rows[row + 1], rows[row + 2]
        au = av = aw = bu = bv = bw = cu = cv = cw = 0.0
        for t in range(length):
            u_t, v_t, w_t = u[t], v[t], w[t]
            a_t, b_t, c_t = a[t], b[t], c[t]
            au, av, aw = au + a_t * u_t, av + a_t * v_t, aw + a_t * w_t
            bu, bv, bw = bu + b_t * u_t, bv + b_t * v_t, bw + b_t * w_t
            cu, cv, cw = cu + c_t * u_t, cv + c_t * v_t, cw + c_t * w_t
        sums = (au, av, aw, bu, bv, bw, cu, cv, cw)
        for entry in range(TILE * TILE):
            out[row + entry // TILE, first + entry % TILE] += factor * sums[entry]


@leaf
def factorize(matrix: Array, size: int, damping: float) -> float:
    """Blocked left-looking Cholesky factorisation of a matrix from `allocate_square`, in place.

    It reads the lower triangle, and leaves the upper factor in the upper triangle. Each diagonal
    entry is first raised by `damping` times itself. Returns the smallest ratio of a pivot to its
    diagonal entry, which is not positive if the factorisation has failed.
    """
    min_pivot = 1.0
    for first in range(0, size, TILE):
        diagonal = (
            matrix[first, first],
            matrix[first + 1, first + 1],
            matrix[first + 2, first + 2],
        )
        add_panel(matrix, first, first, -1.0, matrix)
        for column in range(first, min(first + TILE, size)):
            for previous in range(first, column):
                factor = matrix[column, previous]
                for row in range(column, size):
                    matrix[row, column] -= factor * matrix[row, previous]
            entry = diagonal[column - first] + 1e-300
            pivot = matrix[column, column] + damping * entry + 1e-300
            if not pivot > 0.0:
                return 0.0
            # The ratio is tiny if the entry has underflowed.
            min_pivot = min(min_pivot, pivot / (entry + 1e-200))
            root = math.sqrt(pivot)
            inverse_root = 1.0 / root
            matrix[column, column] = root
            for row in range(column + 1, size):
                matrix[row, column] *= inverse_root
                matrix[column, row] = matrix[row, column]
    return min_pivot


def _solve_with_lapack(factor: Array, vector: Array) -> float:
    solution = dpotrs(factor[: len(vector), : len(vector)].T, vector, lower=True)[0]
    product = float(vector @ solution)
    vector[:] = solution
    return product


@leaf
@interpret_as(_solve_with_lapack)
def solve(factor: Array, vector: Array) -> float:
    """Overwrite `vector` with inv(U.T @ U) @ vector, for the upper triangle U of `factor`.

    Returns the dot product of the old vector and the new one.
    """
    size = len(vector)
    product = 0.0
    for row in range(size):
        vector[row] /= factor[row, row]
        product += vector[row] * vector[row]
        add_scaled(vector[row + 1 :], -vector[row], factor[row][row + 1 :])
    for row in range(size - 1, -1, -1):
        known = dot(vector[row + 1 :], factor[row][row + 1 :])
        vector[row] = (vector[row] - known) / factor[row, row]
    return product


@subroutine
def solve_subset(factor: Array, positions: Array, vector: Array, sign: float, out: Array) -> float:
    """`solve` for `sign * vector[positions]`, into `out[positions]`. `out` may be `vector`."""
    solution = np.empty(len(positions))
    for index in range(len(positions)):
        solution[index] = sign * vector[positions[index]]
    product = solve(factor, solution)
    for index in range(len(positions)):
        out[positions[index]] = solution[index]
    return product
