"""A recursive descent parser that expands the right-hand side of an R formula into terms."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, NoReturn

from ..problem.columns import OFFSET_PREFIX, RANDOM_INTERCEPT_PREFIX, STRATA_PREFIX
from .syntax import TOKEN_PATTERN, format_expression, is_quoted, parse_expression, unquote_name

MAX_TERM_COUNT = 100_000
_MAX_PRODUCT_COUNT = 10 * MAX_TERM_COUNT  # products of two terms, including duplicates
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_NUMBER_PATTERN = re.compile(r"\d+\.?\d*|\.\d+")
_NAME_PATTERN = re.compile(r"[\w.]+")


class Variable(NamedTuple):
    expression: str
    is_column: bool  # whether `expression` is the name of a column
    grouping_columns: tuple[str, ...] = ()  # of a grouping term, such as `(1 | a:b)`


Term = tuple[Variable, ...]
TermSet = dict[frozenset[Variable], Term]  # ordered; `a:b` and `b:a` have the same key


@dataclass(frozen=True)
class ParsedFormula:
    terms: tuple[Term, ...]  # sorted by degree
    has_intercept: bool
    variables: tuple[Variable, ...]  # including those of removed terms
    grouping_terms: dict[str, tuple[str, ...]]  # the columns of each; they are not in `terms`


@lru_cache(64)  # a hyperparameter search fits the same formula many times
def parse_formula(formula: str, column_names: tuple[str, ...]) -> ParsedFormula:
    """`.` excludes the grouping columns, which may follow it, so they need a second pass."""
    parsed = _Parser(formula, column_names, set()).parse()
    grouping_columns = set(chain.from_iterable(parsed.grouping_terms.values()))
    return _Parser(formula, column_names, grouping_columns).parse() if grouping_columns else parsed


class _Parser:
    """Each `_parse_*` method consumes one level of R's operator precedence."""

    def __init__(
        self, formula: str, column_names: tuple[str, ...], grouping_columns: set[str]
    ) -> None:
        self._dot_columns = [name for name in column_names if name not in grouping_columns]
        self._formula = formula
        self._column_names = dict.fromkeys(column_names)
        self._matches = list(TOKEN_PATTERN.finditer(formula))
        self._tokens = [*(match[0] for match in self._matches), ""]
        self._index = 0
        self._product_count = 0
        self._has_intercept = True
        self._is_removing = False
        self._variables: dict[Variable, None] = {}

    def parse(self) -> ParsedFormula:
        self._accept_token("~")
        terms = self._parse_sum()
        self._expect_token("")
        for variable in chain.from_iterable(term for term in terms.values() if len(term) > 1):
            if variable.grouping_columns or variable.expression.startswith(OFFSET_PREFIX):
                self._raise_syntax_error(f"{variable.expression} cannot be in an interaction.")
        groups = [term[0] for term in terms.values() if term[0].grouping_columns]
        other_terms = (term for term in terms.values() if not term[0].grouping_columns)
        return ParsedFormula(
            tuple(sorted(other_terms, key=len)),
            self._has_intercept,
            tuple(self._variables),
            {group.expression: group.grouping_columns for group in groups},
        )

    def _parse_sum(self) -> TermSet:
        terms = self._parse_signed_operand(self._accept_token("+", "-"), {})
        while sign := self._accept_token("+", "-"):
            terms = self._parse_signed_operand(sign, terms)
        return terms

    def _parse_signed_operand(self, sign: str | None, terms: TermSet) -> TermSet:
        """Parse one operand of a sum, and add it to `terms` or remove it from them, in place."""
        is_negative = sign == "-"
        was_removing = self._is_removing
        if is_negative:
            self._is_removing = not was_removing
        unary_sign = self._accept_token("+", "-")
        operand = (
            self._parse_signed_operand(unary_sign, {}) if unary_sign else self._parse_product()
        )
        self._is_removing = was_removing
        if not is_negative:
            return self._add_terms(terms, operand.values())
        for key in operand:
            terms.pop(key, None)
        return terms

    def _parse_product(self) -> TermSet:
        left = self._parse_nesting()
        while operator := self._accept_token("*", "/"):
            right = self._parse_nesting()
            if operator == "*":
                added_terms = [*right.values(), *self._interact_terms(left, right).values()]
            else:
                added_terms = [*self._interact_terms(_merge_terms(left), right).values()]
            left = self._add_terms(left, added_terms)
        return left

    def _parse_nesting(self) -> TermSet:
        left = self._parse_interaction()
        while self._accept_token("%in%"):
            if self._tokens[self._index : self._index + 2] == ["c", "("]:
                self._raise_syntax_error("To test membership, write I(x %in% c(...)).")
            left = self._interact_terms(_merge_terms(self._parse_interaction()), left)
        return left

    def _parse_interaction(self) -> TermSet:
        left = self._parse_power()
        while self._accept_token(":"):
            left = self._interact_terms(left, self._parse_power())
        return left

    def _parse_power(self) -> TermSet:
        start_index = self._index
        base = self._parse_operand()
        has_dot = "." in self._tokens[start_index : self._index]
        if not self._accept_token("**", "^"):
            return base
        token = self._tokens[self._index]
        if not token.isdecimal() or int(token) < 1:
            self._raise_syntax_error("An exponent must be a positive integer, except in I(...).")
        self._index += 1
        exponent = int(token)
        if len(base) == 1 and exponent > 1 and not has_dot:
            self._raise_power_error(base, exponent)
        terms = dict(base)
        newest_terms = base
        for _ in range(exponent - 1):
            products = self._multiply_terms(newest_terms, base)
            newest_terms = {key: term for key, term in products.items() if key not in terms}
            if not newest_terms:
                break
            self._add_terms(terms, newest_terms.values())
        return terms

    def _parse_operand(self) -> TermSet:
        if self._accept_token("("):
            return self._parse_parentheses()
        if self._tokens[self._index : self._index + 2] == ["strata", "("]:
            return self._parse_strata()
        if self._accept_token("."):
            return self._create_terms(Variable(name, True) for name in self._dot_columns)
        if intercept_token := self._accept_token("0", "1"):
            self._has_intercept = intercept_token == ("0" if self._is_removing else "1")
            return {}
        token = self._tokens[self._index]
        if _NUMBER_PATTERN.fullmatch(token):
            self._raise_numeric_term_error()
        if token == "{":
            return self._create_terms([self._parse_variable(self._read_brackets()[1:-1])])
        if not (is_quoted(token) or _NAME_PATTERN.fullmatch(token)):
            self._raise_token_error()
        self._index += 1
        source = token
        while self._tokens[self._index] in ("(", "["):
            source += self._read_brackets()
        if source == token:
            return self._create_terms([Variable(unquote_name(token), True)])
        return self._create_terms([self._parse_variable(source)])

    def _parse_parentheses(self) -> TermSet:
        start_index = self._index
        had_intercept = self._has_intercept
        terms = self._parse_sum()
        if self._accept_token("|"):
            if self._tokens[start_index : self._index] != ["1", "|"]:
                self._raise_syntax_error("Random slopes are not supported. Write (1 | group).")
            self._has_intercept = had_intercept
            self._accept_token("|")  # `||` differs only for slopes
            groups = self._parse_product().values()
            terms = self._create_grouping_terms(RANDOM_INTERCEPT_PREFIX, ":", groups)
        self._expect_token(")")
        return terms

    def _parse_strata(self) -> TermSet:
        self._index += 2
        terms = self._parse_interaction()
        while self._accept_token(","):
            terms |= self._parse_interaction()
        self._expect_token(")")
        return self._create_grouping_terms(STRATA_PREFIX, ", ", _merge_terms(terms).values())

    def _create_grouping_terms(
        self, prefix: str, separator: str, groups: Iterable[Term]
    ) -> TermSet:
        variables = []
        for group in groups:
            if not all(variable.is_column for variable in group):
                self._raise_syntax_error("A grouping term takes columns of X, not expressions.")
            names = tuple(variable.expression for variable in group)
            variables.append(Variable(f"{prefix}{separator.join(names)})", False, names))
        if not variables:
            self._raise_numeric_term_error()
        return self._add_terms({}, ((variable,) for variable in variables))

    def _parse_variable(self, source: str) -> Variable:
        try:
            tree = parse_expression(source, self._column_names)
        except SyntaxError as error:
            self._raise_syntax_error(f"In {source}: {error.msg}.")
        if isinstance(tree, ast.Name):
            return Variable(unquote_name(tree.id), True)
        return Variable(format_expression(tree), False)

    def _read_brackets(self) -> str:
        """Consume the tokens from an opening bracket to its closing one, and return their text."""
        start = self._matches[self._index].start()
        expected_brackets = []
        while True:
            token = self._tokens[self._index]
            if token in _CLOSING_BRACKETS:
                expected_brackets.append(_CLOSING_BRACKETS[token])
            elif token == expected_brackets[-1]:
                expected_brackets.pop()
            elif not token:
                self._raise_token_error()
            self._index += 1
            if not expected_brackets:
                return self._formula[start : self._matches[self._index - 1].end()]

    def _accept_token(self, *candidates: str) -> str | None:
        """Consume and return the next token if it is one of `candidates`."""
        if (token := self._tokens[self._index]) not in candidates:
            return None
        self._index += 1
        return token

    def _expect_token(self, token: str) -> None:
        if self._accept_token(token) is None:
            self._raise_token_error()

    def _create_terms(self, variables: Iterable[Variable]) -> TermSet:
        new_variables = dict.fromkeys(variables)
        self._variables |= new_variables
        return self._add_terms({}, ((variable,) for variable in new_variables))

    def _add_terms(self, terms: TermSet, added_terms: Iterable[Term]) -> TermSet:
        for term in added_terms:
            terms.setdefault(frozenset(term), term)
            if len(terms) > MAX_TERM_COUNT:
                self._raise_size_error()
        return terms

    def _interact_terms(self, left: TermSet, right: TermSet) -> TermSet:
        if not left or not right:
            self._raise_numeric_term_error()
        if len(left) == 1 and left.keys() == right.keys():
            self._raise_power_error(left, 2)
        return self._multiply_terms(left, right)

    def _multiply_terms(self, left: TermSet, right: TermSet) -> TermSet:
        self._product_count += len(left) * len(right)
        if self._product_count > _MAX_PRODUCT_COUNT:
            self._raise_size_error()
        products = (tuple(dict.fromkeys(a + b)) for a in left.values() for b in right.values())
        return self._add_terms({}, products)

    def _raise_syntax_error(self, reason: str) -> NoReturn:
        raise ValueError(f"{self._formula!r} is not a valid formula. {reason}") from None

    def _raise_token_error(self) -> NoReturn:
        token = self._tokens[self._index]
        if token in ("~", "|"):
            raise ValueError(
                f"{self._formula!r} has several parts, separated by {token!r}. Write only the "
                "right-hand side of the ~, and pass the target to fit as y."
            )
        self._raise_syntax_error(
            f"Unexpected token {token!r}." if token else "Unexpected end of input."
        )

    def _raise_numeric_term_error(self) -> NoReturn:
        raise ValueError(
            f"{self._formula!r} has a number in a term, or an empty operand. Write arithmetic as "
            "I(2 * x), and quote a numeric column name with backticks, as in `2`."
        )

    def _raise_power_error(self, terms: TermSet, exponent: int) -> NoReturn:
        (term,) = terms.values()
        base = " * ".join(
            f"`{text}`" if is_column and not text.isidentifier() else text
            for text, is_column, _ in term
        )
        base = base if len(term) == 1 else f"({base})"
        raise ValueError(
            f"{self._formula!r} crosses a term with itself, which gives the same term and not its "
            f"power. Write I({base} ** {exponent}) for the power."
        )

    def _raise_size_error(self) -> NoReturn:
        raise ValueError(
            f"{self._formula!r} expands to too many terms. The limit is {MAX_TERM_COUNT:,} terms, "
            f"from {_MAX_PRODUCT_COUNT:,} products. Use fewer columns or a lower interaction order."
        )


def _merge_terms(terms: TermSet) -> TermSet:
    """Return the single interaction of all the variables in `terms`, if there are any."""
    term = tuple(dict.fromkeys(chain.from_iterable(terms.values())))
    return {frozenset(term): term} if term else {}
