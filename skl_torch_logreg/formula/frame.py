"""The output of a formula with an offset or a grouping term, which estimators find by name."""

from typing import Any, ClassVar, NoReturn

import pandas as pd
from scipy.sparse import issparse

from ..problem.columns import RESERVED_PREFIXES
from .columns import Table
from .design import FormulaDesign


class FormulaFrame(pd.DataFrame):
    """A data frame that other transformers cannot read. Frames derived from it are plain."""

    _metadata: ClassVar[list[str]] = ["formula_column_names", "refitted_factors"]
    _accessors: ClassVar[set[str]] = set()  # otherwise `dir` would read `sparse`
    is_formula_frame = True

    def _reject_conversion(self) -> NoReturn:
        names = [name for name in self if name.startswith(RESERVED_PREFIXES)]
        raise ValueError(
            f"A Formula with {names} must directly precede an estimator of skl_torch_logreg, since "
            "another step would rescale or rename those columns. To standardise a column, write "
            "scale(x) in the formula. To read the values, call to_numpy()."
        )

    # As a property, it also stops a ColumnTransformer, which only tests for the attribute.
    __array__ = property(_reject_conversion)
    sparse = property(_reject_conversion)


def create_frame(matrix: Any, design: FormulaDesign, table: Table) -> FormulaFrame:
    """Return the columns of `matrix`, and then the labels of each grouping term."""
    if issparse(matrix):
        frame = pd.DataFrame.sparse.from_spmatrix(matrix, columns=design.column_names).fillna(0.0)
    else:
        frame = pd.DataFrame(matrix, columns=design.column_names, copy=False)
    for term, names in design.grouping_terms.items():
        frame[term] = _combine_labels([table.read_labels(name) for name in names])
    return FormulaFrame(frame.set_axis(table.index))


def _combine_labels(columns: list[Any]) -> Any:
    if len(columns) == 1:
        return columns[0]
    first, *others = (column.astype(object).map(_format_label) for column in columns)
    return first.str.cat(others, sep=":")


def _format_label(label: Any) -> str:
    """1.0 equals 1, as in a single column. Escaping keeps ("a:b", "c") apart from ("a", "b:c")."""
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return text.replace("\\", "\\\\").replace(":", "\\:")
