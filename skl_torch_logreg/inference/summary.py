"""The result of `summarize`."""

from typing import Any

import numpy as np

from .covariance.factored_matrix import HypothesisTest
from .reporting import frame_metadata, latex, text_and_html
from .results import hypothesis_tests
from .results.estimates import Estimates, NamedTests
from .serialization import restore_summary, serialize_summary


class Summary(Estimates):
    """A coefficient table and measures of fit. A value that would be invalid is NaN.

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
    is_feature : ndarray of shape (n_terms,)
        False for intercepts and thresholds.
    unidentified, separated, fixed, at_bound, too_few_clusters : list
        The terms that have no standard error, for each of the reasons.
    interval_kind : {"confidence", "posterior"}
    ci : {"wald", "profile"}
    alpha : float
    cov_type : str
    weight_type : {"frequency", "sampling"} or None
    residual_df : float
        With sampling weights, the degrees of freedom of the t and F tests. For grouped counts,
        those of the deviance, which the tests use under `cov_type="quasi"`. Otherwise infinity.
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
    log_likelihood, deviance, null_deviance, aic, bic : float
    pseudo_r2 : float
        McFadden's.
    lr_statistic, lr_df, lr_p_value : float
        The likelihood-ratio test against the model without features. Under `cov_type="quasi"` it
        is an F test, and `lr_statistic` is `lr_df` times F.
    concordance : named tuple or None
        For two classes: `concordant`, `discordant`, `tied` and `somers_d`.
    ks : float or None
        For two classes, the Kolmogorov-Smirnov distance between their logits.
    icc : float
        With random intercepts, the correlation between the latent logits of two rows that share
        all their levels.
    title : str
    notes : list of str
        The text under the table. Each DataFrame has them in `attrs`, with `title`,
        `modelled_class`, `reference` and `interval_kind`.
    """

    __module__ = "skl_torch_logreg"  # pickles name the public path, which will not move

    def to_frame(self) -> Any:
        """A pandas DataFrame with one row per term.

        `ci_low` and `ci_high` are for `coef`. The odds ratio has `odds_ratio_low` and
        `odds_ratio_high`. `columns.name` states the classes compared and the kind of interval.
        """
        frame = _import_pandas().DataFrame(self._get_table_columns(), index=self._create_index())
        return frame_metadata.label_coefficients(frame, self)

    def to_latex(self) -> str:
        """A `tabular` with the title, the rounded table and the notes. It needs booktabs."""
        return latex.render_latex(self)

    def cov_params(self) -> Any:
        """The covariance of the coefficients, as a DataFrame labelled like `to_frame`."""
        matrix = self._covariance.to_matrix()
        lacks_std_err = np.isnan(self.std_err)
        matrix[lacks_std_err] = np.nan
        matrix[:, lacks_std_err] = np.nan
        frame = _import_pandas().DataFrame(matrix, self._create_index(), self._create_index())
        return frame_metadata.attach_metadata(frame, self)

    def term_tests(self) -> Any:
        """For each term of a formula or each encoded column, a test that it has no effect.

        These are the Type II tests of R's `car::Anova`: each term is tested in the model without
        the interactions that contain it. They are Wald tests, or likelihood-ratio tests after
        `ci="profile"`, which Firth's fit has by default. They cover all the classes of a
        multinomial model. The DataFrame has `statistic`, `df` and `p_value`. Under
        `cov_type="quasi"` they are F tests, and the column `f_statistic` is `statistic / df`.
        """
        frame = self._tabulate_tests(hypothesis_tests.compute_term_tests(self))
        if self.cov_type == "quasi":
            frame.insert(2, "f_statistic", frame["statistic"] / frame["df"])
        return frame

    def wald_test(self, terms: Any) -> HypothesisTest:
        """Test that some terms are all zero, and return `statistic`, `df` and `p_value`.

        `terms` is a name or a list of names, from the index of `term_tests` or of `to_frame`.
        """
        return hypothesis_tests.compute_wald_test(self, terms)

    def lr_test(self, smaller_summary: "Summary") -> HypothesisTest:
        """The likelihood-ratio test against a model nested in this one, on the same rows.

        Under `cov_type="quasi"` it is an F test, as in `term_tests`.
        """
        return hypothesis_tests.compute_lr_test(self, smaller_summary)

    def proportional_odds_test(self) -> Any:
        """Brant's test for an ordinal model: a row `"overall"`, and then one for each term."""
        if isinstance(self._brant_tests, str):
            raise ValueError(f"This model has no test of proportional odds. {self._brant_tests}")
        return self._tabulate_tests(self._brant_tests)

    def estimate_contrast(self, rows: Any, reference_rows: Any) -> Any:
        """The odds ratio of each row against its reference row, through the whole Pipeline.

        Parameters
        ----------
        rows, reference_rows : as for the model's `predict`
            They are paired by position. Either may be a single row, which is used in every pair.

        Returns
        -------
        DataFrame
            `odds_ratio`, its Wald interval `odds_ratio_low` and `odds_ratio_high`, the `std_err` of
            its logarithm, `p_value`, and a `note` that says why an estimate or its error is NaN. A
            multinomial model has a row for each pair and each class except the reference. For an
            ordinal model, the odds are those of a higher level, at any threshold.
        """
        from .effects.contrasts import estimate_contrast  # it imports pandas

        return estimate_contrast(self, rows, reference_rows)

    def marginal_effects(
        self, X: Any, *, columns: Any = None, sample_weight: Any = None, scale: str = "difference"
    ) -> Any:
        """The average effect of each raw column on the probability, through the whole Pipeline.

        Parameters
        ----------
        X : as for the model's `predict`
            The rows to average over.
        columns : list of str, default=None
            None selects all the columns that the model uses.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row in the average. It is required if the fit had unequal weights,
            and 1 then gives an unweighted average.
        scale : {"difference", "ratio"}, default="difference"
            "ratio" reports `risk_ratio`: the ratio of two levels' mean probabilities, or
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

    def predict_interval(self, X: Any) -> Any:
        """A DataFrame of `probability`, `ci_low` and `ci_high`, with the index of X.

        A binary model gives the probability of `modelled_class`. A multinomial or ordinal model has
        a row for each row of X and each class. `columns.name` states the class and the kind of
        interval. A row is NaN if it has a level that no training row has, or is not identified,
        and `attrs["notes"]` then gives the reason.
        """
        from .effects.intervals import predict_interval  # it imports pandas

        return predict_interval(self, X)

    def random_deviations(self) -> Any:
        """A DataFrame with a row for each grouping column of a model with random intercepts.

        It has `std`, the limits `ci_low` and `ci_high` of its profile-likelihood interval, `icc`,
        which is the column's fraction of the latent variance, and `n_levels`.
        """
        names = "std", "ci_low", "ci_high", "icc", "n_levels"
        deviations = _require_random_intercepts(self._deviations)
        frame = _import_pandas().DataFrame.from_dict(deviations, "index", columns=names)
        return frame_metadata.attach_metadata(frame.rename_axis("column"), self)

    def random_effects(self) -> Any:
        """A DataFrame of each level's `estimate`, `std_err`, `ci_low` and `ci_high`, in log-odds.

        It is indexed by grouping column and level. They describe the level's intercept given the
        data, with the coefficients and the variances treated as known.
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

    def _tabulate_tests(self, tests: NamedTests) -> Any:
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
