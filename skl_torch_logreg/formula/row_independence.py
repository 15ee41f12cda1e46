"""Checking that an expression's value in a row depends only on that row and on the fitted state.

The check is behavioural: it evaluates the expression on subsets of the training rows, and compares
the results with those on all the rows. Compositions of elementwise functions need no check.
"""

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .columns import Table
from .expressions import evaluate_expression, resolve_expression, resolve_function
from .functions import has_fitted_parameters, is_elementwise, split_columns
from .operators import OPERATORS
from .syntax import Membership, format_expression, is_quoted

_RELATIVE_TOLERANCE = 1e-12  # of a column's largest magnitude; BLAS rounding depends on the shape


def validate_row_independence(
    expression: str, input_columns: list[str], table: Table, state: dict[str, Any], value: Any
) -> None:
    """Raise a ValueError unless subsets of `table` reproduce `value`, the full table's result."""
    subexpressions = _list_unverified_subexpressions(expression, frozenset(input_columns))
    if subexpressions is None:
        return
    outputs = list(map(np.asarray, split_columns(value).values()))
    if any(output.shape != (table.row_count,) for output in outputs):
        raise ValueError(f"{expression} does not return one value for each row of X.")
    sort_keys = [*(np.asarray(table[name]) for name in input_columns), *outputs[:1]]
    subsets = [
        (row_indices, table.select_rows(row_indices, input_columns))
        for row_indices in _select_row_subsets(sort_keys)
    ]
    for row_indices, subset in subsets:
        try:
            results = split_columns(evaluate_expression(expression, input_columns, subset, state))
        except ValueError:
            _raise_dependence_error(expression)
        expected = [output[row_indices] for output in outputs]
        actual = list(map(np.asarray, results.values()))
        if len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
            _raise_dependence_error(expression)
    tables = [table, *(subset for row_indices, subset in subsets if len(row_indices) == 1)]
    if any(
        _is_statistic(subexpression, input_columns, tables, state)
        for subexpression in subexpressions
    ):
        _raise_dependence_error(expression)


def _select_row_subsets(sort_keys: list[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """For each key, yield the row of each extreme value, and the lower and the upper half."""
    extreme_indices = set()
    for key in sort_keys:
        order = np.argsort(key if key.dtype.kind in "biufmM" else pd.factorize(key)[0])
        extreme_indices |= {order[0], order[-1]}
        lower_half, upper_half = np.array_split(order, 2)
        # Reversing one half detects a dependence on row order, even if the rows are sorted.
        yield from (half for half in (lower_half, upper_half[::-1]) if len(half))
    yield from np.array(sorted(extreme_indices))[:, None]


def _is_statistic(
    expression: str, input_columns: list[str], tables: list[Table], state: dict[str, Any]
) -> bool:
    """Whether `expression` has the same shape on all `tables`, but not the same value.

    A statistic may affect no training row's result, as in `x.where(x >= 0, x.mean())` for x >= 0.
    """
    results: list[NDArray[Any]] = []
    for table in tables:
        try:
            result = evaluate_expression(expression, input_columns, table, state)
        except ValueError:  # it uses a local variable of the enclosing expression
            return False
        if not isinstance(result, int | float | str | np.generic | np.ndarray | pd.Series):
            return False
        results.append(np.asarray(result))
        if results[-1].shape != results[0].shape:
            return False
    if [result.tolist() for result in results] == [table.row_count for table in tables]:
        return False  # the row count, as in `np.zeros(len(x))`
    return not all(_is_close(result, results[0]) for result in results[1:])


def _is_close(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    if actual.shape != expected.shape:
        return False
    is_missing = pd.isna(expected)
    if not np.array_equal(pd.isna(actual), is_missing):
        return False
    actual = actual[~is_missing]
    expected = expected[~is_missing]
    if actual.dtype.kind == expected.dtype.kind == "f":
        scale = np.max(abs(expected), initial=0.0, where=np.isfinite(expected))
        return np.allclose(actual, expected, rtol=0, atol=_RELATIVE_TOLERANCE * scale)
    return np.array_equal(actual, expected)


@lru_cache(1024)
def _list_unverified_subexpressions(
    expression: str, input_columns: frozenset[str]
) -> list[str] | None:
    """Return the calls that may compute a statistic, or None if `expression` is elementwise."""
    tree = resolve_expression(expression, input_columns)
    if _is_elementwise(tree):
        return None
    calls = []
    stack = [tree]
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Call) and has_fitted_parameters(resolve_function(node.func)):
            stack += node.args[:1]  # `fit` stores the other arguments
            continue
        if isinstance(node, ast.Call) and node is not tree and not _is_elementwise(node):
            calls.append(format_expression(node))
        stack += ast.iter_child_nodes(node)  # type: ignore[arg-type]
    return calls


def _is_elementwise(node: ast.AST) -> bool:
    """Whether `node` consists only of columns, scalars and operations known to be elementwise."""
    match node:
        case ast.Constant():
            return True
        case ast.Name(identifier):
            return is_quoted(identifier)
        case ast.UnaryOp(_, operand):
            return _is_elementwise(operand)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            is_known = type(operator).__name__ in OPERATORS and not isinstance(operator, Membership)
            return is_known and _is_elementwise(left) and _is_elementwise(right)
        case ast.Call(callee, [first_argument, *other_arguments], keywords):
            function = resolve_function(callee)
            parameters = [*other_arguments, *keywords]
            if has_fitted_parameters(function):
                return _is_elementwise(first_argument) and not any(map(_reads_column, parameters))
            is_known = is_elementwise(function, 1 + len(other_arguments)) and not keywords
            return is_known and all(map(_is_elementwise, [first_argument, *other_arguments]))
    return False


def _reads_column(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Name) and is_quoted(node.id) for node in ast.walk(tree))


def _raise_dependence_error(expression: str) -> NoReturn:
    raise ValueError(
        f"The value of {expression} in a row depends on the other rows of X, so a prediction would "
        "depend on which rows are predicted together. Use center(x) or scale(x), which store their "
        "statistics in fit; or write the statistic as a constant; or precompute the column."
    ) from None
