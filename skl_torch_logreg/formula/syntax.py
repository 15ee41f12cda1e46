"""Tokens, and the conversion between an expression's text and its Python syntax tree.

Expressions have Python's syntax, but `^`, `&`, `|` and `!` have R's meaning and precedence. In the
tree, the identifier of a quoted column includes its backticks, so it cannot collide with another.
"""

import ast
import re
from collections.abc import Container
from copy import deepcopy
from functools import reduce

TOKEN_PATTERN = re.compile(
    r"""`[^`]*` | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [\w.]+ | %in% | \*\* | != | \S""",
    re.VERBOSE,
)
# These Python operators have the precedence of the R operators.
_PYTHON_OPERATORS = {"^": "**", "&": " and ", "|": " or ", "!": " not "}
_ALIAS_PREFIX = "_quoted_column_"


def is_quoted(token: str) -> bool:
    return len(token) > 1 and token[0] == token[-1] == "`"


def unquote_name(token: str) -> str:
    return token[1:-1] if is_quoted(token) else token


def parse_expression(source: str, column_names: Container[str] = ()) -> ast.expr:
    """Parse `source`. As in R, a name with dots is one identifier if it is in `column_names`."""
    aliases: dict[str, str] = {}

    def translate_token(match: re.Match[str]) -> str:
        token = match[0]
        is_dotted_name = token[0].isalpha() and "." in token and token in column_names
        if is_dotted_name and not source.startswith("(", match.end()):
            token = f"`{token}`"
        if not is_quoted(token):
            return _PYTHON_OPERATORS.get(token, token)
        alias = f"{_ALIAS_PREFIX}{len(aliases)}"
        aliases[alias] = token
        return f" {alias} "

    tree = ast.parse(f"({TOKEN_PATTERN.sub(translate_token, source)})", mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = aliases.get(node.id, node.id)
    return _LogicalOperatorRewriter().visit(tree)


def format_expression(tree: ast.expr) -> str:
    """Return the canonical text of `tree`, which `parse_expression` parses to the same tree."""
    if any(isinstance(node, ast.Compare) for node in ast.walk(tree)):
        tree = _ComparisonParenthesizer().visit(deepcopy(tree))
    return ast.unparse(tree)


class _LogicalOperatorRewriter(ast.NodeTransformer):
    """Replace `and`, `or` and `not`, which arrays do not support, by `&`, `|` and `~`."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operator = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        operands = map(self.visit, node.values)
        return reduce(lambda left, right: ast.BinOp(left, operator, right), operands)

    def visit_Not(self, node: ast.Not) -> ast.Invert:
        return ast.Invert()


class _ComparisonParenthesizer(ast.NodeTransformer):
    """Keep the parentheses of `(a & b) == c`, which are redundant in Python but not in R."""

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        self.generic_visit(node)
        node.left, *node.comparators = (
            ast.Name(f"({ast.unparse(operand)})")
            if isinstance(operand, ast.BinOp) and isinstance(operand.op, ast.BitAnd | ast.BitOr)
            else operand
            for operand in (node.left, *node.comparators)
        )
        return node
