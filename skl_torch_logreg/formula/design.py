"""A formula's terms, fitted to a table."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import chain, compress, product
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ..problem.columns import OFFSET_PREFIX
from .blocks import MatrixBlock, concatenate_blocks, multiply_blocks
from .columns import Table
from .expressions import find_input_columns
from .factors import Factor, fit_factor
from .parser import parse_formula
from .reduction import Subterm, split_terms

_MAX_COLUMN_COUNT = 1_000_000

# The result of each factor's `read_values`, keyed by the factor's expression.
ValuesByFactor = dict[str, NDArray[Any]]


@dataclass
class FormulaDesign:
    factors: dict[str, Factor]
    subterms: list[tuple[str, Subterm]]  # pairs of a term's name and one of its subterms
    numeric_columns: list[str]  # the columns of X that were numeric in `fit`
    grouping_terms: dict[str, tuple[str, ...]] = field(default_factory=dict)  # and their columns

    @classmethod
    def fit(
        cls, formula: str, table: Table, references: dict[str, Any], handle_unknown: str
    ) -> tuple[Self, ValuesByFactor]:
        parsed = parse_formula(formula, tuple(table))
        for expression, is_column, _ in parsed.variables:  # removed terms must exist too
            if is_column:
                table.require_column(expression)
            else:
                find_input_columns(expression, table)
        for name in chain.from_iterable(parsed.grouping_terms.values()):
            table.read_labels(name)  # raises for a missing label
        factors: dict[str, Factor] = {}
        values: ValuesByFactor = {}
        for variable in dict.fromkeys(chain.from_iterable(parsed.terms)):
            if (key := variable.expression) in factors:
                raise ValueError(f"{key} is both an expression and a column. Rename the column.")
            factors[key], values[key] = fit_factor(variable, table, references, handle_unknown)
        categorical_names = [
            factor.name for factor in factors.values() if factor.levels is not None
        ]
        if unknown_names := [name for name in references if name not in categorical_names]:
            raise ValueError(
                f"reference has the keys {unknown_names}, but the formula's categorical factors "
                f"are {categorical_names}. Write C(name) to treat a numeric column as categorical."
            )
        name_counts = Counter(factor.name for factor in factors.values())
        for factor in factors.values():
            if name_counts[factor.name] > 1:  # as in `C(dose) + dose`
                factor.name = factor.expression
        terms = tuple(tuple(variable.expression for variable in term) for term in parsed.terms)
        spanning_factors = frozenset(
            key for key, factor in factors.items() if factor.reduced_suffixes is not None
        )
        subterms_by_term = split_terms(terms, spanning_factors, parsed.has_intercept)
        subterms = [
            (":".join(factors[key].name for key in term), subterm)
            for term, term_subterms in zip(terms, subterms_by_term, strict=True)
            for subterm in term_subterms
        ]
        input_columns = dict.fromkeys(
            name for factor in factors.values() for name in factor.input_columns
        )
        numeric_columns = [name for name in input_columns if table[name].dtype.kind in "iuf"]
        design = cls(factors, subterms, numeric_columns, dict(parsed.grouping_terms))
        column_count = sum(design.subterm_column_counts) + len(design.grouping_terms)
        if not 0 < column_count <= _MAX_COLUMN_COUNT:
            raise ValueError(
                f"{formula!r} produces {column_count:,} columns, but must produce from 1 to "
                f"{_MAX_COLUMN_COUNT:,}. A categorical factor with one level produces none."
            )
        return design, values

    @cached_property
    def subterm_column_counts(self) -> list[int]:
        return [
            math.prod(
                len(self.factors[key].get_suffixes(is_reduced)) for key, is_reduced in subterm
            )
            for _, subterm in self.subterms
        ]

    @cached_property
    def column_names(self) -> NDArray[Any]:
        names: list[str] = []
        for _, subterm in self.subterms:
            names_by_factor = [
                self.factors[key].get_column_names(is_reduced) for key, is_reduced in subterm
            ]
            # The first factor varies fastest, as in `multiply_blocks`.
            combinations = product(*reversed(names_by_factor))
            names += [":".join(reversed(combination)) for combination in combinations]
        return np.array(names, dtype=object)

    @cached_property
    def needs_frame(self) -> bool:
        """Whether the estimator must find an offset or a grouping column by its name."""
        has_offset = any(key.startswith(OFFSET_PREFIX) for key in self.factors)
        return has_offset or bool(self.grouping_terms)

    def read_values(self, table: Table, handle_unknown: str) -> ValuesByFactor:
        table.coerce_numeric_columns(self.numeric_columns)
        return {
            key: factor.read_values(table, handle_unknown) for key, factor in self.factors.items()
        }

    def find_unseen_levels(self, table: Table) -> NDArray[Any]:
        """Return a mask of the rows with a level that `read_values` replaces or rejects."""
        table.coerce_numeric_columns(self.numeric_columns)
        is_unseen = np.zeros(table.row_count, bool)
        for factor in self.factors.values():
            if factor.levels is not None:
                codes, labels = pd.factorize(factor.read_labels(table))
                levels = set(factor.levels)
                is_unseen |= np.array([label not in levels for label in labels.tolist()])[codes]
        return is_unseen

    def create_block(self, values: ValuesByFactor, row_count: int = 1) -> MatrixBlock:
        """Return the numeric columns. `row_count` is used only if there are none."""
        if not self.subterms:
            return csr_array((row_count, 0))
        blocks = {
            (key, is_reduced): self.factors[key].create_block(values[key], is_reduced)
            for key, is_reduced in set(chain.from_iterable(subterm for _, subterm in self.subterms))
        }
        return concatenate_blocks(
            [
                reduce(multiply_blocks, map(blocks.__getitem__, subterm))
                for _, subterm in self.subterms
            ]
        )

    def select_dependent_columns(self, column: str) -> tuple[NDArray[Any], Self]:
        """Return the indices of the output columns that depend on `column`, and their design."""
        is_dependent = [
            any(column in self.factors[key].input_columns for key, _ in subterm)
            for _, subterm in self.subterms
        ]
        subterms = list(compress(self.subterms, is_dependent))
        factors = {key: self.factors[key] for _, subterm in subterms for key, _ in subterm}
        column_indices = np.flatnonzero(np.repeat(is_dependent, self.subterm_column_counts))
        return column_indices, type(self)(factors, subterms, [])
