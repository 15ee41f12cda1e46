"""The result of `summarize`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..public_path import use_public_path
from ..type_aliases import DataFrame, Features, Label
from .covariance.factored_matrix import HypothesisTest
from .reporting import frame_metadata, latex, text_and_html
from .results import hypothesis_tests
from .results.estimates import Estimates, NamedTests
from .serialization import restore_summary, serialize_summary


@use_public_path
class Summary(Estimates):
    """A coefficient table and measures of fit, as `summarize` returns them.

    A value that would be invalid is NaN.

    Attributes
    ----------
    terms : list
        The names of the rows. For a multinomial model, pairs of a class and a name.
    term_groups : list
        For each row, the formula's term or the encoded column to which it belongs. None for
        intercepts and thresholds.
    reference_levels : dict
        The level that each category's rows are compared with, by group.
    coef, std_err : ndarray of shape (n_terms,)
        The estimates and their standard errors.
    unidentified, separated, fixed, at_bound, too_few_clusters : list
        The terms that have no standard error, for each of the reasons.
    interval_kind : {"confidence", "posterior"}
        An L2 penalty gives posterior intervals, and no p-values.
    ci : {"wald", "profile"}
        The method of the intervals.
    alpha : float
        The level of the intervals is `1 - alpha`.
    cov_type : str
        The kind of covariance that was used.
    weight_type : {"frequency", "sampling"} or None
        How the weights were interpreted, if there were any.
    dispersion : float
        For grouped counts, Pearson's chi-squared divided by `residual_df`. Otherwise NaN.
    reference : label or None
        The class that the others are compared with. None for an ordinal model.
    modelled_class : label or None
        The class whose odds and probability a binary model's results describe.
    n_observations : float
        The sum of the frequency weights, or else the number of rows that have weight.
    n_params : float
        The number of identified parameters. Under a penalty, the effective number.
    log_likelihood, deviance, null_deviance : float
        As in R. The null model keeps the offsets. It has an intercept if the model has one, or has
        columns that add up to one.
    aic, bic : float
        The information criteria, from `n_params` and `n_observations`.
    pseudo_r2 : float
        McFadden's R-squared.
    lr_statistic, lr_df, lr_p_value : float
        The likelihood-ratio test against the null model. Under `cov_type="quasi"` it is an F test,
        and `lr_statistic` is `lr_df` times F.
    concordance : Concordance or None
        For two classes: `concordant`, `discordant`, `tied` and `somers_d`.
    ks : float or None
        For two classes, the Kolmogorov-Smirnov distance between their logits.
    icc : float
        With random intercepts, the correlation between the latent logits of two rows that share all
        their levels.
    title : str
        The text above the table.
    notes : list of str
        The text under the table. Each DataFrame has them in `attrs`, with `title`,
        `modelled_class`, `reference` and `interval_kind`.

    Examples
    --------
    >>> from skl_torch_logreg import LogisticRegression, summarize
    >>> X, y = [[0]] * 10 + [[1]] * 10, [1] * 2 + [0] * 8 + [1] * 5 + [0] * 5
    >>> summary = summarize(LogisticRegression(alpha=0).fit(X, y), X, y)
    >>> summary.terms, summary.coef.round(2)
    (['intercept', 'x0'], array([-1.39,  1.39]))
    >>> summary.predict_interval([[1]]).round(2).to_dict("records")
    [{'probability': 0.5, 'ci_low': 0.22, 'ci_high': 0.78}]
    """

    def to_frame(self) -> DataFrame:
        """Convert the coefficient table to a pandas DataFrame.

        Returns
        -------
        DataFrame of shape (n_terms, 9)
            The columns are `coef`, `std_err`, `z`, `p_value`, `ci_low` and `ci_high`, and then
            `odds_ratio`, `odds_ratio_low` and `odds_ratio_high`. `columns.name` states the classes
            compared and the kind of interval.
        """
        frame = _import_pandas().DataFrame(self._get_table_columns(), index=self._create_index())
        return frame_metadata.label_coefficients(frame, self)

    def to_latex(self) -> str:
        """Render the coefficient table as LaTeX.

        Returns
        -------
        str
            A `tabular` with the title, the rounded table and the notes. It needs the package
            booktabs.
        """
        return latex.render_latex(self)

    def cov_params(self) -> DataFrame:
        """Get the covariance of the coefficients.

        Returns
        -------
        DataFrame of shape (n_terms, n_terms)
            Both axes are labelled as the rows of `to_frame` are.
        """
        matrix = self._covariance.to_matrix()
        lacks_std_err = np.isnan(self.std_err)
        matrix[lacks_std_err] = np.nan
        matrix[:, lacks_std_err] = np.nan
        frame = _import_pandas().DataFrame(matrix, self._create_index(), self._create_index())
        return frame_metadata.attach_metadata(frame, self)

    def term_tests(self) -> DataFrame:
        """Test, for each term of a formula or each encoded column, that it has no effect.

        These are the Type II tests of R's `car::Anova`: each term is tested in the model without
        the interactions that contain it. They are Wald tests, or likelihood-ratio tests after
        `ci="profile"`, which Firth's fit has by default. They cover all the classes of a
        multinomial model.

        Returns
        -------
        DataFrame
            A row for each term, with `statistic`, `df` and `p_value`. Under `cov_type="quasi"` they
            are F tests, and the column `f_statistic` is `statistic / df`.
        """
        frame = self._tabulate_tests(hypothesis_tests.compute_term_tests(self))
        if self.cov_type == "quasi":
            frame.insert(2, "f_statistic", frame["statistic"] / frame["df"])
        return frame

    def wald_test(self, terms: Label | Iterable[Label]) -> HypothesisTest:
        """Test that some terms are all zero, with the others in the model.

        Parameters
        ----------
        terms : str or list of str
            Names from the index of `term_tests` or of `to_frame`.

        Returns
        -------
        HypothesisTest
            A named tuple of `statistic`, on the chi-squared scale, `df` and `p_value`.
        """
        return hypothesis_tests.compute_wald_test(self, terms)

    def lr_test(self, smaller_summary: "Summary") -> HypothesisTest:
        """Test this model against a nested one by their likelihood ratio.

        Under `cov_type="quasi"` it is an F test, as in `term_tests`.

        Parameters
        ----------
        smaller_summary : Summary
            The summary of the nested model, on the same rows.

        Returns
        -------
        HypothesisTest
            A named tuple of `statistic`, on the chi-squared scale, `df` and `p_value`.
        """
        return hypothesis_tests.compute_lr_test(self, smaller_summary)

    def proportional_odds_test(self) -> DataFrame:
        """Test an ordinal model's assumption of proportional odds, by Brant's method.

        Returns
        -------
        DataFrame
            A row "overall" and then one for each term, with `statistic`, `df` and `p_value`.
        """
        if isinstance(self._brant_tests, str):
            raise ValueError(f"This model has no test of proportional odds. {self._brant_tests}")
        return self._tabulate_tests(self._brant_tests)

    def estimate_contrast(self, rows: Features, reference_rows: Features) -> DataFrame:
        """Estimate the odds ratio of each row against its reference row, through the Pipeline.

        Parameters
        ----------
        rows : {array-like, DataFrame} of shape (n_pairs, n_columns)
            The rows to compare, as for the model's `predict`.
        reference_rows : {array-like, DataFrame} of shape (n_pairs, n_columns)
            They are paired with `rows` by position. Either may be a single row, which is used in
            every pair.

        Returns
        -------
        DataFrame
            It has `odds_ratio`, its Wald interval `odds_ratio_low` and `odds_ratio_high`, the
            `std_err` of its logarithm, `p_value`, and a `note` that says why an estimate or its
            error is NaN. A multinomial model has a row for each pair and each class except the
            reference. For an ordinal model, the odds are those of a higher level, at any threshold.
        """
        from .effects.contrasts import estimate_contrast  # it imports pandas

        return estimate_contrast(self, rows, reference_rows)

    def marginal_effects(
        self,
        X: Features,
        *,
        columns: Sequence[str] | None = None,
        sample_weight: ArrayLike | None = None,
        scale: str = "difference",
    ) -> DataFrame:
        """Estimate each raw column's average effect on the probability, through the Pipeline.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The rows to average over, as for the model's `predict`.
        columns : list of str, default=None
            The raw columns to report. None selects all those that the model uses.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row in the average. It is required if the fit had unequal weights,
            and 1 then gives an unweighted average.
        scale : {"difference", "ratio"}, default="difference"
            With "ratio", it reports `risk_ratio`: the ratio of two levels' mean probabilities, or
            `exp(mean slope / mean probability)` for a numeric column. Its interval and p-value
            use `log_std_err`, the delta method's standard error of its logarithm.

        Returns
        -------
        DataFrame
            Indexed by column, and first by class if the model is multinomial or ordinal. A numeric
            column gets its mean slope. A categorical or 0/1 column gets a row for each level's
            difference from the reference, which `contrast` names. `note` says why an effect is NaN,
            or what it excludes.
        """
        from .effects.marginal_effects import compute_marginal_effects  # it imports pandas

        return compute_marginal_effects(self, X, columns, sample_weight, scale)

    def predict_interval(self, X: Features) -> DataFrame:
        """Predict each row's probability, with its interval.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The rows, as for the model's `predict`.

        Returns
        -------
        DataFrame
            It has `probability`, `ci_low` and `ci_high`, and the index of X. A binary model gives
            the probability of `modelled_class`. A multinomial or ordinal model has a row for each
            row of X and each class. `columns.name` states the class and the kind of interval. A row
            is NaN if it has a level that no training row has, or is not identified, and
            `attrs["notes"]` then gives the reason.
        """
        from .effects.intervals import predict_interval  # it imports pandas

        return predict_interval(self, X)

    def random_deviations(self) -> DataFrame:
        """Tabulate the standard deviations of a model with random intercepts.

        Returns
        -------
        DataFrame of shape (n_grouping_columns, 5)
            It has `std`, the limits `ci_low` and `ci_high` of its profile-likelihood interval,
            `icc`, which is the column's fraction of the latent variance, and `n_levels`.
        """
        names = "std", "ci_low", "ci_high", "icc", "n_levels"
        deviations = _require_random_intercepts(self._deviations)
        frame = _import_pandas().DataFrame.from_dict(deviations, "index", columns=names)
        return frame_metadata.attach_metadata(frame.rename_axis("column"), self)

    def random_effects(self) -> DataFrame:
        """Tabulate each level's random intercept, in log-odds.

        The results describe the intercept given the data, with the coefficients and the variances
        treated as known.

        Returns
        -------
        DataFrame
            It has `estimate`, `std_err`, `ci_low` and `ci_high`, and is indexed by grouping column
            and level.
        """
        pandas, frames = _import_pandas(), {}
        for name, (levels, estimates, std_errs) in _require_random_intercepts(
            self._effects
        ).items():
            columns = {"estimate": estimates, **self._compute_wald_columns(estimates, std_errs)}
            index = pandas.Index(levels, tupleize_cols=False)
            frames[name] = pandas.DataFrame(columns, index).drop(columns=["z", "p_value"])
        return frame_metadata.label_coefficients(
            pandas.concat(frames, names=["column", "level"]), self
        )

    def _tabulate_tests(self, tests: NamedTests) -> DataFrame:
        index = _import_pandas().Index([name for name, _ in tests], name="term")
        frame = _import_pandas().DataFrame(
            [test for _, test in tests], index, HypothesisTest._fields
        )
        return frame_metadata.attach_metadata(frame, self)

    def _create_index(self) -> Any:
        if self._predictor.family != "multinomial":
            return _import_pandas().Index(self.terms, name="term")
        return _import_pandas().MultiIndex.from_tuples(self.terms, names=["class", "term"])

    def __getstate__(self) -> dict[str, Any]:
        return serialize_summary(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(restore_summary(state))

    def __repr__(self) -> str:
        return text_and_html.render_text(self)

    def _repr_html_(self) -> str:
        return text_and_html.render_html(self)


def _require_random_intercepts[Value](value: Value | None) -> Value:
    if value is None:
        raise ValueError("This model has no random intercepts. Fit a TorchMixedEffectsClassifier.")
    return value


def _import_pandas() -> Any:
    import pandas  # optional, and slow to import

    return pandas
