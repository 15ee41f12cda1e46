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
_PYTHON_OPERATORS = {"^": "**", "&": " and ", "|": " or ", "!": " not ", "%in%": " @ _in_ @ "}
_DOTTED_NAMES = ("as.factor", "include.lowest", "dig.lab")
_ALIAS_PREFIX = "_quoted_column_"


class Membership(ast.cmpop):
    """R's elementwise `%in%`. Python's `in` keeps its own meaning."""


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
        if not is_quoted(token) and token not in _DOTTED_NAMES:
            return _PYTHON_OPERATORS.get(token, token)
        alias = f"{_ALIAS_PREFIX}{len(aliases)}"
        aliases[alias] = token
        return f" {alias} "

    tree = ast.parse(f"({TOKEN_PATTERN.sub(translate_token, source)})", mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = aliases.get(node.id, node.id)
        elif isinstance(node, ast.keyword) and node.arg in aliases:
            node.arg = aliases[node.arg]
    return _OperatorRewriter().visit(tree)


def format_expression(tree: ast.expr) -> str:
    """Return the canonical text of `tree`, which `parse_expression` parses to the same tree."""
    if any(isinstance(node, ast.Compare) for node in ast.walk(tree)):
        tree = _ComparisonParenthesizer().visit(deepcopy(tree))
    return ast.unparse(tree).replace(" in \0", " %in% ")


class _OperatorRewriter(ast.NodeTransformer):
    """Restore `%in%`. Replace `and`, `or` and `not`, which arrays lack, by `&`, `|` and `~`."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node.left:
            case ast.BinOp(
                ast.BinOp(_, ast.Mult() | ast.Div()) as product, _, ast.Name("_in_")
            ) if (
                product.col_offset == node.col_offset  # without parentheses, `%in%` binds first
            ):
                product.right = ast.Compare(product.right, [Membership()], [node.right])
                return product
            case ast.BinOp(operand, _, ast.Name("_in_")):
                return ast.Compare(operand, [Membership()], [node.right])
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operator = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        operands = map(self.visit, node.values)
        return reduce(lambda left, right: ast.BinOp(left, operator, right), operands)

    def visit_Not(self, node: ast.Not) -> ast.Invert:
        return ast.Invert()


class _ComparisonParenthesizer(ast.NodeTransformer):
    """Keep the parentheses of `(a & b) == c` and `(a + b) %in% c`, which R needs."""

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        self.generic_visit(node)
        is_membership = isinstance(node.ops[0], Membership)
        weaker_operators = ast.operator if is_membership else ast.BitAnd | ast.BitOr
        node.left, *node.comparators = (
            ast.Name(f"({ast.unparse(operand)})")
            if isinstance(operand, ast.BinOp) and isinstance(operand.op, weaker_operators)
            else operand
            for operand in (node.left, *node.comparators)
        )
        if is_membership:  # `format_expression` replaces the `in` before a null character
            node.ops = [ast.In()]
            node.comparators = [ast.Name(f"\0{ast.unparse(node.comparators[0])}")]
        return node
