"""Resolving the names of an expression such as `bs(age, df=4)`, and evaluating it on a table."""

import ast
import builtins
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from .columns import Table, suggest_match, validate_text_column
from .functions import FUNCTIONS, is_stateful
from .operators import OPERATORS, convert_boolean
from .syntax import format_expression, is_quoted, parse_expression, unquote_name

# A resolved tree quotes every column. Its other identifiers are local, or refer to this namespace.
_NAMESPACE: dict[str, Any] = (
    vars(builtins)
    | FUNCTIONS
    | {f"<{name}>": function for name, function in OPERATORS.items()}
    | {"<convert_boolean>": convert_boolean}
)
_MODULE_NAMES = ("np", "contr")
_STATE_NAME = "<state>"


def find_input_columns(expression: str, table: Table) -> list[str]:
    """Return the columns that `expression` reads, or raise if `table` lacks one."""
    input_columns = []
    for identifier in _find_free_identifiers(expression):
        name = unquote_name(identifier)
        if name in table or identifier not in _NAMESPACE:
            table.require_column(name)
            input_columns.append(name)
    return list(dict.fromkeys(input_columns))


def evaluate_expression(
    expression: str, input_columns: Iterable[str], table: Table, state: dict[str, Any]
) -> Any:
    """Evaluate `expression`. Stateful calls such as `bs` initialize `state`, then reuse it."""
    code = _compile_expression(expression, frozenset(input_columns))
    columns = {f"`{name}`": table[name] for name in input_columns}
    try:
        with np.errstate(all="ignore"):  # the caller reports values that are not finite
            return eval(code, {"__builtins__": _NAMESPACE, _STATE_NAME: state, **columns})
    except Exception as error:
        for column in columns.values():
            validate_text_column(column)
        raise ValueError(f"{expression} could not be evaluated. {error}") from error


def resolve_expression(expression: str, input_columns: Iterable[str]) -> ast.expr:
    """Return the tree of `expression`, in which each reference to `input_columns` is quoted."""
    resolver = _NameResolver(frozenset(input_columns))
    return resolver.visit(parse_expression(expression))


def resolve_function(node: ast.expr) -> Any:
    """Return the object that a node such as `log` or `np.log` names, or else None."""
    if isinstance(node, ast.Attribute):
        parent = resolve_function(node.value)
        return None if parent is None else getattr(parent, node.attr, None)
    return _NAMESPACE.get(node.id) if isinstance(node, ast.Name) else None


@lru_cache(1024)
def _find_free_identifiers(expression: str) -> tuple[str, ...]:
    resolver = _NameResolver(frozenset())
    resolver.visit(parse_expression(expression))
    return tuple(resolver.free_identifiers)


@lru_cache(1024)
def _compile_expression(expression: str, input_columns: frozenset[str]) -> CodeType:
    tree = ast.Expression(_CallRewriter().visit(resolve_expression(expression, input_columns)))
    return compile(ast.fix_missing_locations(tree), "<formula>", "eval")


class _NameResolver(ast.NodeTransformer):
    """Quote the identifiers in `input_columns`, except callees and local variables."""

    def __init__(self, input_columns: frozenset[str]) -> None:
        self._input_columns = input_columns
        self._local_names: frozenset[str] = frozenset()
        self.free_identifiers: list[str] = []

    def visit_Name(self, node: ast.Name) -> ast.Name:
        if node.id not in self._local_names:
            self.free_identifiers.append(node.id)
            if node.id in self._input_columns and not is_quoted(node.id):
                node.id = f"`{node.id}`"
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_module = isinstance(node.value, ast.Name) and node.value.id in _MODULE_NAMES
        return node if is_module else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
                return self.visit(ast.Name(f"`{name}`", ast.Load()))
            case ast.Call(ast.Name(name)):
                if name not in _NAMESPACE and name not in self._local_names:
                    hint = suggest_match(name, FUNCTIONS) or " Prefix a NumPy function with 'np.'."
                    raise ValueError(f"The formula calls {name!r}, an unknown function.{hint}")
                node.args = list(map(self.visit, node.args))
                node.keywords = list(map(self.visit, node.keywords))
                return node
        return self.generic_visit(node)

    def _visit_scope(self, node: ast.AST) -> ast.AST:
        outer_names = self._local_names
        if isinstance(node, ast.Lambda):
            self._local_names |= {
                child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)
            }
        for generator in getattr(node, "generators", ()):
            targets = ast.walk(generator.target)
            self._local_names |= {name.id for name in targets if isinstance(name, ast.Name)}
        self.generic_visit(node)
        self._local_names = outer_names
        return node

    visit_Lambda = _visit_scope
    visit_GeneratorExp = _visit_scope
    visit_ListComp = _visit_scope
    visit_SetComp = _visit_scope
    visit_DictComp = _visit_scope


class _CallRewriter(ast.NodeTransformer):
    """Replace operators by calls of `OPERATORS`, and pass each stateful call its state."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self._rewrite_operator(node, node.op, [node.left, node.right])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return self._rewrite_operator(node, node.op, [node.operand])

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1:
            return self.generic_visit(node)
        return self._rewrite_operator(node, node.ops[0], [node.left, *node.comparators])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = resolve_function(node.func)
        state_key = format_expression(node) if is_stateful(function) else None
        self.generic_visit(node)
        for keyword in node.keywords:
            keyword.arg = keyword.arg and keyword.arg.replace(".", "_")  # as in `include.lowest`
        if state_key is not None:
            get_state = ast.Attribute(ast.Name(_STATE_NAME, ast.Load()), "setdefault", ast.Load())
            state = ast.Call(get_state, [ast.Constant(state_key), ast.Dict([], [])], [])
            node.keywords.append(ast.keyword("_state", state))
        elif isinstance(function, np.ufunc) and any("d" in types for types in function.types):
            node.args = [_create_call("convert_boolean", [argument]) for argument in node.args]
        return node

    def _rewrite_operator(
        self, node: ast.expr, operator: ast.AST, operands: list[ast.expr]
    ) -> ast.AST:
        if (name := type(operator).__name__) not in OPERATORS:
            return self.generic_visit(node)
        return _create_call(name, list(map(self.visit, operands)))


def _create_call(name: str, arguments: list[ast.expr]) -> ast.Call:
    return ast.Call(ast.Name(f"<{name}>", ast.Load()), arguments, [])
