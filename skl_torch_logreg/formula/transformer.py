"""The scikit-learn transformer. It imports formulaic and pandas only when it is used."""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ..public_path import use_public_path
from ..sklearn_private import StrOptions, get_output_config
from ..type_aliases import ArrayResult, Label
from .blocks import MatrixBlock, has_low_density
from .named_array import attach_column_names

_MIN_SPARSE_COLUMN_COUNT = 500


@use_public_path
class Formula(TransformerMixin, BaseEstimator):
    """Transform a data frame into the design matrix that an R formula specifies.

    Parameters
    ----------
    formula : str
        The right-hand side of a formula, such as `"race * smoke + bs(age, df=4)"`. Text and
        categorical columns are encoded as indicators. The output has no intercept column, since
        the estimator fits the intercept. With `offset(x)`, `(1 | group)` or `strata(id)`, the
        output is a pandas DataFrame, and the estimator must be the next step.
    reference : dict, default=None
        The reference level, keyed by column name. The default is the first level of a categorical
        dtype, or else the first in sorted order.
    handle_unknown : {"auto", "error", "most_common"}, default="auto"
        How `transform` handles a level that was not seen in `fit`. "error" raises a ValueError,
        and "most_common" encodes it as the column's most common level. "auto" is "most_common" if
        the column's categorical dtype declared the level in `fit`, and "error" otherwise.
    sparse : bool or "auto", default="auto"
        Whether to return a CSR matrix. "auto" does if the output has at least 500 columns and
        its density is below 1/3.

    Attributes
    ----------
    terms_ : ndarray of shape (n_features_out,)
        The term of the formula to which each output column belongs.
    levels_ : dict
        The levels of each categorical factor, with the reference first.
    sparse_output_ : bool
        Whether `transform` returns a CSR matrix, or a DataFrame with sparse numeric columns.
    feature_names_in_ : ndarray of shape (n_columns,)
        The names of the columns of X.
    n_features_in_ : int
        The number of columns of X.

    Examples
    --------
    >>> import pandas as pd
    >>> from skl_torch_logreg import Formula
    >>> X = pd.DataFrame({"age": [30, 40, 50], "diet": ["fish", "veg", "veg"]})
    >>> formula = Formula("age * diet").fit(X)
    >>> formula.get_feature_names_out().tolist()
    ['age', 'diet[veg]', 'age:diet[veg]']
    >>> formula.transform(X[:2]).tolist()
    [[30.0, 0.0, 0.0], [40.0, 1.0, 40.0]]
    """

    _returns_plain_frame = False  # `convert_to_sklearn` sets it, so that scikit-learn can predict

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "formula": [str],
        "reference": [dict, None],
        "handle_unknown": [StrOptions({"auto", "error", "most_common"})],
        "sparse": ["boolean", StrOptions({"auto"})],
    }

    def __init__(
        self,
        formula: str,
        *,
        reference: Mapping[str, Label] | None = None,
        handle_unknown: str = "auto",
        sparse: bool | str = "auto",
    ) -> None:
        self.formula = formula
        self.reference = reference
        self.handle_unknown = handle_unknown
        self.sparse = sparse

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit the levels, and the parameters of stateful functions such as `bs` and `scale`.

        Parameters
        ----------
        X : DataFrame of shape (n_samples, n_columns)
            A pandas, polars or pyarrow table with the columns that the formula names.
        y : array-like, default=None
            Ignored. It is accepted for use in a Pipeline.

        Returns
        -------
        Self
            The fitted transformer.
        """
        self._fit(self._create_table(X))
        return self

    def fit_transform(self, X: ArrayLike, y: ArrayLike | None = None) -> ArrayResult:
        """Fit to X and transform it, reading it only once.

        Parameters
        ----------
        X : DataFrame of shape (n_samples, n_columns)
            A pandas, polars or pyarrow table with the columns that the formula names.
        y : array-like, default=None
            Ignored. It is accepted for use in a Pipeline.

        Returns
        -------
        {ndarray, sparse matrix, DataFrame} of shape (n_samples, n_features_out)
            The float64 design matrix, and then the labels of any grouping terms. It is a pandas
            DataFrame if the formula has an offset or a grouping term.
        """
        table = self._create_table(X)
        output = self._create_output(self._fit(table), table)
        # The next step rejects `prior_coef` for these, since their units have just changed.
        factors = self._design.factors.values()
        output.refitted_factors = [factor.name for factor in factors if factor.state]
        return output

    def transform(self, X: ArrayLike) -> ArrayResult:
        """Compute the design matrix.

        Parameters
        ----------
        X : DataFrame of shape (n_samples, n_columns)
            A pandas, polars or pyarrow table with the columns that the formula names.

        Returns
        -------
        {ndarray, sparse matrix, DataFrame} of shape (n_samples, n_features_out)
            The float64 design matrix, and then the labels of any grouping terms. It is a pandas
            DataFrame if the formula has an offset or a grouping term.
        """
        check_is_fitted(self)
        table = self._create_table(X)
        output = self._create_output(self._create_block(table), table)
        return output.copy() if self._returns_plain_frame and self._design.needs_frame else output

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[Any]:
        """Get the names of the output columns.

        Parameters
        ----------
        input_features : array-like of str, default=None
            Ignored, since the formula names its input columns.

        Returns
        -------
        ndarray of shape (n_features_out,)
            Names such as `race[Black]:smoke` and `bs(age, df=4)[1]`.
        """
        check_is_fitted(self)
        return np.append(
            self._design.column_names, np.array([*self._design.grouping_terms], object)
        )

    def _fit(self, table: Any) -> MatrixBlock:
        self._validate_params()
        references = {str(name): level for name, level in (self.reference or {}).items()}
        design, values = _import_submodule("design").FormulaDesign.fit(
            self.formula, table, references, self.handle_unknown
        )
        block = design.create_block(values, table.row_count)
        is_sparse = block.shape[1] >= _MIN_SPARSE_COLUMN_COUNT and has_low_density(block)
        self.sparse_output_ = is_sparse if self.sparse == "auto" else bool(self.sparse)
        self._design = design
        self.n_features_in_ = len(table)
        self.feature_names_in_ = np.array(list(table), dtype=object)
        terms = np.array([term for term, _ in design.subterms], dtype=object)
        self.terms_ = np.array(
            [*terms.repeat(design.subterm_column_counts), *design.grouping_terms], object
        )
        self.levels_ = {
            factor.name: factor.list_levels()
            for factor in design.factors.values()
            if factor.levels is not None
        }
        return block

    def _create_table(self, X: Any) -> Any:
        table_type = _import_submodule("columns").Table
        return X if isinstance(X, table_type) else table_type(X)

    def _create_block(self, X: Any) -> Any:
        table = self._create_table(X)
        values = self._design.read_values(table, self.handle_unknown)
        return self._design.create_block(values, table.row_count)

    def _create_output(self, block: MatrixBlock, table: Any) -> Any:
        matrix = block.tocsr() if self.sparse_output_ else block.toarray()
        if not self._design.needs_frame:
            return attach_column_names(matrix, self._design.column_names)
        if get_output_config("transform", self)["dense"] == "polars":
            raise ValueError(
                f"{self.formula!r} has an offset or a grouping term, so its output must be a "
                "pandas DataFrame. Call set_output(transform='pandas') on the Formula."
            )
        frame = _import_submodule("frame").create_frame(matrix, self._design, table)
        return attach_column_names(frame, self.get_feature_names_out())

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_design" in state:
            state["_design"] = _import_submodule("serialization").serialize_design(self._design)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_design" in state:
            self._design = _import_submodule("serialization").deserialize_design(state["_design"])


def _import_submodule(name: str) -> ModuleType:
    try:
        return import_module(f".{name}", __package__)
    except ImportError as error:
        raise ImportError(
            "Formula requires formulaic. Install it with: pip install 'skl-torch-logreg[formula]'"
        ) from error
