"""The numbers in a summary, against statsmodels and closed forms."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from torch.autograd.functional import hessian, jacobian
from torch.nn import functional

from skl_torch_logreg import (
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    summarize,
)

TABLE_X = np.repeat([0.0, 1.0], 4)[:, None]
TABLE_Y = np.array([1, 0, 0, 0, 1, 1, 1, 0])
TABLE_STD_ERRS = np.array([1.154701, 1.632993])
COV_TYPES = ["nonrobust", "HC0", "cluster"]
ALL_COV_TYPES = [*COV_TYPES, "HC1", "HC3"]
FAMILIES = [(TorchLogisticClassifier, 2), (TorchLogisticClassifier, 3), (TorchOrdinalClassifier, 4)]
GROUPS = np.random.default_rng(1).integers(40, size=300)


def simulate_data(class_count=2, row_count=300):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    latent = X @ [1.0, -0.5, 0.0] + rng.logistic(size=row_count)
    return X, np.digitize(latent, np.linspace(-1, 2, class_count + 1)[1:-1])


def fit_unpenalized(X, y, estimator_type=TorchLogisticClassifier, weights=None, **params):
    return estimator_type(**{"C": np.inf, **params}).fit(X, y, weights)


def create_covariance_options(cov_type, groups=GROUPS):
    return {"cov_type": cov_type, "groups": groups if cov_type == "cluster" else None}


def create_frequency_options(weights):
    return {"sample_weight": weights, "weight_type": "frequency"}


def fit_statsmodels(model, cov_type="nonrobust"):
    options = {"cov_kwds": {"groups": GROUPS}} if cov_type == "cluster" else {}
    return model.fit(disp=0, cov_type=cov_type, **options)


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_binary_table(cov_type):
    X, y = simulate_data()
    expected = fit_statsmodels(sm.Logit(y, sm.add_constant(X)), cov_type)
    frame = summarize(
        fit_unpenalized(X, y), X, y, alpha=0.1, **create_covariance_options(cov_type)
    ).to_frame()
    assert list(frame.index) == ["intercept", "x0", "x1", "x2"]
    assert list(frame) == [
        *("coef", "std_err", "z", "p_value", "ci_low", "ci_high"),
        *("odds_ratio", "odds_ratio_low", "odds_ratio_high"),
    ]
    columns = (
        expected.params,
        expected.bse,
        expected.tvalues,
        expected.pvalues,
        expected.conf_int(0.1),
    )
    ratios = np.exp(expected.params), np.exp(expected.conf_int(0.1))
    assert_allclose(frame, np.column_stack((*columns, *ratios)), rtol=1e-5)


@pytest.mark.parametrize(("class_count", "baseline_type"), [(2, sm.Logit), (3, sm.MNLogit)])
def test_goodness_of_fit_statistics(class_count, baseline_type):
    X, y = simulate_data(class_count)
    expected = fit_statsmodels(baseline_type(y, sm.add_constant(X)))
    summary = summarize(fit_unpenalized(X, y), X, y)
    assert_allclose(
        [
            summary.log_likelihood,
            summary.deviance,
            summary.null_deviance,
            summary.aic,
            summary.bic,
            summary.pseudo_r2,
        ],
        [
            expected.llf,
            -2 * expected.llf,
            -2 * expected.llnull,
            expected.aic,
            expected.bic,
            expected.prsquared,
        ],
        rtol=1e-6,
    )
    assert_allclose(
        [summary.lr_statistic, summary.lr_df, summary.lr_p_value],
        [expected.llr, expected.df_model, expected.llr_pvalue],
        rtol=1e-5,
    )


def test_concordance_and_ks():
    X, y = simulate_data()
    model = fit_unpenalized(X, y)
    summary = summarize(model, X, y)
    scores = model.decision_function(X)
    assert summary.concordance.somers_d == pytest.approx(2 * roc_auc_score(y, scores) - 1)
    assert summary.ks == pytest.approx(stats.ks_2samp(scores[y == 1], scores[y == 0]).statistic)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("reference", [0, 2])
def test_multinomial_contrasts(cov_type, reference):
    X, y = simulate_data(3)
    other_classes = [k for k in range(3) if k != reference]
    recoded = np.argsort([reference, *other_classes])[y]
    expected = fit_statsmodels(sm.MNLogit(recoded, sm.add_constant(X)), cov_type)
    frame = summarize(
        fit_unpenalized(X, y), X, y, reference=reference, **create_covariance_options(cov_type)
    ).to_frame()
    assert list(frame.index) == [
        (k, t) for k in other_classes for t in ("intercept", "x0", "x1", "x2")
    ]
    assert_allclose(frame["coef"], expected.params.T.ravel(), atol=1e-5)
    assert_allclose(frame["std_err"], expected.bse.T.ravel(), rtol=1e-5)


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_ordinal_errors(cov_type):
    X, y = simulate_data(4)
    summary = summarize(
        fit_unpenalized(X, y, TorchOrdinalClassifier), X, y, **create_covariance_options(cov_type)
    )
    expected = OrderedModel(y, X, distr="logit").fit(
        method="newton",
        disp=0,
        cov_type=cov_type,
        **({"cov_kwds": {"groups": GROUPS}} if cov_type == "cluster" else {}),
    )

    # statsmodels stores the first threshold and the logarithms of the increments.
    def convert_to_thresholds(params):
        return np.r_[expected.model.transform_threshold_params(params)[1:-1], params[:3]]

    transform_jacobian = approx_fprime(expected.params, convert_to_thresholds, centered=True)
    assert summary.terms == ["0|1", "1|2", "2|3", "x0", "x1", "x2"]
    assert summary.is_feature.tolist() == [False] * 3 + [True] * 3
    assert_allclose(summary.coef, convert_to_thresholds(expected.params), atol=1e-5)
    assert_allclose(
        summary.std_err**2,
        np.diag(transform_jacobian @ expected.cov_params() @ transform_jacobian.T),
        1e-4,
    )
    expected_lr_test = [np.nan, np.nan] if cov_type == "cluster" else [expected.llr, 3]
    assert_allclose([summary.lr_statistic, summary.lr_df], expected_lr_test, rtol=1e-6)


def test_two_ordered_levels_are_a_binary_model():
    summary = summarize(
        fit_unpenalized(TABLE_X, TABLE_Y, TorchOrdinalClassifier, order=[1, 0]), TABLE_X, TABLE_Y
    )
    assert summary.terms == ["1|0", "x0"]
    assert_allclose(summary.coef, [-np.log(3), -np.log(9)], rtol=1e-5)
    assert_allclose(summary.std_err, TABLE_STD_ERRS, rtol=1e-5)


@pytest.mark.parametrize("cov_type", ALL_COV_TYPES)
@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
def test_frequency_weights_equal_repeated_rows(estimator_type, class_count, cov_type):
    X, y = simulate_data(class_count)
    weights = np.where(GROUPS == 3, 0, np.random.default_rng(2).integers(4, size=len(y)))
    model = fit_unpenalized(X, y, estimator_type, weights)
    rows = np.repeat(np.arange(len(y)), weights)
    weighted = summarize(
        model, X, y, **create_frequency_options(weights), **create_covariance_options(cov_type)
    )
    repeated = summarize(
        model, X[rows], y[rows], **create_covariance_options(cov_type, GROUPS[rows])
    )
    assert_allclose(weighted.to_frame(), repeated.to_frame(), rtol=1e-8)
    assert repr(weighted).split("\n\n")[:3] == repr(repeated).split("\n\n")[:3]
    assert "frequency weights" in repr(weighted)


@pytest.mark.parametrize("estimator_type", [TorchLogisticClassifier, TorchOrdinalClassifier])
def test_a_class_with_zero_weight_is_omitted(estimator_type):
    X, y = simulate_data(4)
    has_weight = y != 1
    actual = summarize(
        fit_unpenalized(X, y, estimator_type, has_weight), X, y, sample_weight=has_weight
    ).to_frame()
    expected = summarize(
        fit_unpenalized(X[has_weight], y[has_weight], estimator_type), X[has_weight], y[has_weight]
    ).to_frame()
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


@pytest.mark.parametrize("cov_type", ALL_COV_TYPES)
@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
@pytest.mark.parametrize("convert", [sparse.csr_array, torch.from_numpy, np.float32])
def test_std_errs_are_invariant_to_the_container_and_dtype(
    convert, estimator_type, class_count, cov_type
):
    X, y = simulate_data(class_count)
    expected = summarize(
        fit_unpenalized(X, y, estimator_type), X, y, **create_covariance_options(cov_type)
    )
    actual = summarize(
        fit_unpenalized(convert(X), y, estimator_type),
        convert(X),
        y,
        **create_covariance_options(cov_type),
    )
    assert_allclose(actual.std_err, expected.std_err, rtol=1e-4)


@pytest.mark.parametrize("cov_type", ["cluster", "HC3"])
def test_rows_in_several_blocks(cov_type, monkeypatch):
    X, y = simulate_data(3, 3000)
    model = fit_unpenalized(X, y)
    options = create_covariance_options(cov_type, np.tile(GROUPS, 10))
    expected = summarize(model, X, y, **options)
    monkeypatch.setattr("skl_torch_logreg.operators.shard.get_block_row_count", lambda *_: 700)
    monkeypatch.setattr("skl_torch_logreg.inference.covariance.sandwich.MAX_SCRATCH_ENTRIES", 500)
    monkeypatch.setattr("skl_torch_logreg.inference.covariance.leverage.MAX_SCRATCH_ENTRIES", 5000)
    assert_allclose(summarize(model, X, y, **options).std_err, expected.std_err)


@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
def test_hc3_is_the_jackknife_of_one_newton_step(estimator_type, class_count):
    X, y = simulate_data(class_count, 40)
    summary = summarize(fit_unpenalized(X, y, estimator_type), X, y, cov_type="HC3")
    coef = torch.tensor(summary.coef)
    Z = torch.tensor(sm.add_constant(X))
    pad = functional.pad

    def compute_row_loss(coef, row):
        if estimator_type is TorchOrdinalClassifier:
            cumulative_probabilities = (coef[:3] - Z[row, 1:] @ coef[3:]).sigmoid()
            return -pad(pad(cumulative_probabilities, (1, 0)), (0, 1), value=1).diff()[y[row]].log()
        return -pad(coef.view(-1, 4) @ Z[row], (1, 0)).log_softmax(0)[y[row]]

    gradients, hessians = (
        torch.stack([derivative(partial(compute_row_loss, row=row), coef) for row in range(40)])
        for derivative in (jacobian, hessian)
    )
    steps = torch.linalg.solve(hessians.sum(0) - hessians, gradients)
    assert_allclose(summary.cov_params(), steps.T @ steps, rtol=1e-6)


@pytest.mark.parametrize("factor", [1e-100, 1e-4, 1e4, 1e100])
def test_std_errs_scale_with_the_column_units(factor):
    summary = summarize(fit_unpenalized(TABLE_X * factor, TABLE_Y), TABLE_X * factor, TABLE_Y)
    assert_allclose(summary.std_err, TABLE_STD_ERRS / [1, factor], rtol=1e-5)


@pytest.mark.parametrize(("offset", "dtype"), [(2000, np.float32), (1.7e9, np.float64)])
def test_column_offsets_affect_only_the_intercept(offset, dtype):
    X = (TABLE_X + offset).astype(dtype)
    model = fit_unpenalized(X, TABLE_Y)
    summary = summarize(model, X, TABLE_Y)
    intercept_error = np.sqrt(4 / 3 * ((offset + 1) ** 2 + offset**2))
    assert_allclose(summary.std_err, [intercept_error, TABLE_STD_ERRS[1]], rtol=1e-3)
    assert_allclose(summary.coef, [model.intercept_[0], model.coef_[0, 0]], rtol=1e-12)


def test_without_an_intercept():
    X, y = simulate_data()
    summary = summarize(fit_unpenalized(X, y, fit_intercept=False), X, y)
    assert summary.terms == ["x0", "x1", "x2"]
    assert_allclose(summary.std_err, fit_statsmodels(sm.Logit(y, X)).bse, rtol=1e-5)
    assert (summary.null_deviance, summary.lr_df) == (pytest.approx(600 * np.log(2)), 3)


@pytest.mark.parametrize(
    ("params", "precisions"),
    [
        ({}, [0, 1, 1, 1]),
        ({"penalty_factor": [0, 1, 30]}, [0, 0, 1, 30]),
        ({"solver": "liblinear", "intercept_scaling": 0.5}, [4, 1, 1, 1]),
    ],
)
def test_l2_gets_a_laplace_posterior(params, precisions):
    X, y = simulate_data()
    model = fit_unpenalized(X, y, weights=np.full(len(y), 3), C=0.1, **params)
    summary = summarize(model, X, y, **create_frequency_options(np.full(len(y), 3)))
    Z = sm.add_constant(X)
    p = model.predict_proba(X)[:, 1]
    information = 3 * Z.T * (p * (1 - p)) @ Z
    posterior = np.linalg.inv(information + np.diag(precisions) / 0.1)
    assert_allclose(summary.std_err**2, np.diag(posterior))
    assert summary.n_params == pytest.approx(np.trace(posterior @ information))
    assert summary.interval_kind == "posterior"
    assert summary.to_frame()[["z", "p_value"]].isna().all(axis=None)
    assert np.isnan(summary.lr_p_value)
    assert "posterior sd" in repr(summary)


def test_multinomial_posterior():
    X, y = simulate_data(3)
    model = fit_unpenalized(X, y, C=0.1)

    def compute_objective(flat_params):
        """The first intercept is fixed, since only differences are identified."""
        coef = flat_params[:9].reshape(3, 3)
        intercept = np.r_[model.intercept_[0], flat_params[9:]]
        label_probabilities = softmax(X @ coef.T + intercept, 1)[np.arange(len(y)), y]
        return -np.log(label_probabilities).sum() + 5 * np.square(coef).sum()

    V = np.linalg.inv(
        approx_hess(np.r_[model.coef_.ravel(), model.intercept_[1:]], compute_objective)
    )
    expected = [V[9, 9], *(V[j, j] + V[j + 3, j + 3] - 2 * V[j, j + 3] for j in range(3))]
    assert_allclose(summarize(model, X, y).std_err[:4] ** 2, expected, rtol=1e-3)


def test_an_empty_column_has_the_prior_variance():
    X = sparse.csr_array(np.column_stack((TABLE_X, np.zeros((8, 5)))))
    assert_allclose(summarize(fit_unpenalized(X, TABLE_Y, C=4), X, TABLE_Y).std_err[2:], 2)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("bounds", [None, (0.5, 0.5)])
def test_null_deviance_is_independent_of_the_prior(fit_intercept, bounds):
    model = TorchLogisticClassifier(fit_intercept=fit_intercept, bounds=bounds)
    expected = summarize(model.fit(TABLE_X, TABLE_Y), TABLE_X, TABLE_Y)
    model.set_params(prior_coef=[[2.0]]).fit(TABLE_X, TABLE_Y)
    assert_allclose(summarize(model, TABLE_X, TABLE_Y).null_deviance, expected.null_deviance)


def test_cross_validated_model():
    X, y = simulate_data()
    model = TorchLogisticClassifierCV(Cs=[0.05, 0.5], cv=3).fit(X, y)
    expected = summarize(fit_unpenalized(X, y, C=model.C_), X, y)
    assert_allclose(summarize(model, X, y).std_err, expected.std_err, rtol=1e-3)


def test_a_fixed_coefficient_is_an_offset():
    X, y = simulate_data()
    summary = summarize(fit_unpenalized(X, y, bounds={0: (0.7, 0.7)}), X, y)
    free_columns = sm.add_constant(X[:, 1:])
    expected = sm.GLM(y, free_columns, sm.families.Binomial(), offset=0.7 * X[:, 0]).fit()
    assert (summary.fixed, summary.unidentified, summary.lr_df) == (["x0"], [], 2)
    assert_allclose(summary.std_err, np.insert(expected.bse, 1, np.nan), rtol=1e-5)
    assert_allclose([summary.aic, summary.null_deviance], [expected.aic, expected.null_deviance])


@pytest.mark.parametrize("class_count", [2, 3])
def test_inactive_bounds_do_not_change_std_errs(class_count):
    X, y = simulate_data(class_count)
    bounded = summarize(fit_unpenalized(X, y, bounds={0: (-5, None), 1: (None, 5)}), X, y)
    assert_allclose(bounded.std_err, summarize(fit_unpenalized(X, y), X, y).std_err, rtol=1e-4)


def test_class_weights_use_the_sandwich_covariance():
    X, y = simulate_data()
    model = fit_unpenalized(X, y, class_weight={0: 1, 1: 4})
    summary = summarize(model, X, y, cov_type="HC0")
    Z = sm.add_constant(X)
    p = model.predict_proba(X)[:, 1]
    class_weights = np.where(y, 4, 1)
    bread = np.linalg.inv(Z.T * (class_weights * p * (1 - p)) @ Z)
    assert_allclose(
        summary.std_err**2, np.diag(bread @ (Z.T * (class_weights * (y - p)) ** 2 @ Z) @ bread)
    )
    assert np.isnan([summary.aic, summary.log_likelihood, summary.lr_p_value]).all()


def test_firth_on_separated_data():
    y = np.array([1, 1, 0, 0, 1, 1, 1, 1])
    summary = summarize(fit_unpenalized(TABLE_X, y, firth=True), TABLE_X, y)
    assert_allclose(summary.coef, [0, np.log(9)], atol=1e-3)
    assert_allclose(summary.std_err**2, [1, 1 + 1 / 0.36], rtol=1e-3)

    def compute_penalized_log_likelihood(p, q):  # half a row is added to each cell
        return 2.5 * np.log(p * (1 - p)) + 4.5 * np.log(q) + 0.5 * np.log(1 - q)

    assert summary.lr_statistic == pytest.approx(
        2
        * (compute_penalized_log_likelihood(0.5, 0.9) - compute_penalized_log_likelihood(0.7, 0.7))
    )


def test_thousands_of_sparse_columns():
    """With one indicator per cell and no intercept, a variance is 1 / events + 1 / non-events."""
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 9, size=(2000, 2))
    X = sparse.csr_array(sparse.kron(sparse.eye_array(2000), np.ones((2, 1))))
    y = np.tile([0, 1], 2000)
    weights = counts.ravel()
    model = fit_unpenalized(X, y, weights=weights, fit_intercept=False, tol=1e-6)
    summary = summarize(model, X, y, **create_frequency_options(weights))
    assert_allclose(summary.std_err**2, (1 / counts).sum(1), rtol=1e-3)
    assert "1,500 more terms" in repr(summary)


@pytest.mark.parametrize("scale", [1e-9, 1.01, 700.3])
@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
def test_results_are_invariant_to_the_sampling_weight_scale(estimator_type, class_count, scale):
    X, y = simulate_data(class_count)
    integer_weights = np.random.default_rng(3).integers(1, 90, len(y))
    model = fit_unpenalized(X, y, estimator_type, integer_weights)
    expected = summarize(model, X, y, sample_weight=integer_weights, weight_type="sampling")
    actual = summarize(model, X, y, sample_weight=integer_weights * scale)
    assert_allclose(actual.to_frame(), expected.to_frame(), rtol=1e-6)
    assert actual.n_observations == 300


def test_fractions_can_be_declared_frequencies():
    X, y = simulate_data()
    model = fit_unpenalized(X, y)
    actual = summarize(model, X, y, sample_weight=np.full(300, 0.25), weight_type="frequency")
    assert_allclose(actual.std_err, 2 * summarize(model, X, y).std_err)


def expand_to_weighted_rows(X, positive, negative):
    return np.vstack((X, X)), np.repeat([1, 0], len(X)), np.r_[positive, negative]


def test_binomial_counts_as_two_rows():
    X = simulate_data()[0]
    rng = np.random.default_rng(4)
    trials = rng.integers(1, 9, len(X))
    events = rng.binomial(trials, expit(X[:, 0]))
    expanded_X, expanded_y, weights = expand_to_weighted_rows(X, events, trials - events)
    summary = summarize(
        fit_unpenalized(expanded_X, expanded_y, weights=weights),
        expanded_X,
        expanded_y,
        **create_frequency_options(weights),
    )
    expected = sm.GLM(
        np.c_[events, trials - events], sm.add_constant(X), sm.families.Binomial()
    ).fit()
    assert_allclose([summary.coef, summary.std_err], [expected.params, expected.bse], atol=1e-6)


def test_soft_labels_as_two_rows():
    X = simulate_data()[0]
    proportions = expit(X[:, 0] + np.random.default_rng(5).normal(size=len(X)))
    expanded_X, expanded_y, weights = expand_to_weighted_rows(X, proportions, 1 - proportions)
    options = create_covariance_options("cluster", np.tile(np.arange(len(X)), 2))
    summary = summarize(
        fit_unpenalized(expanded_X, expanded_y, weights=weights),
        expanded_X,
        expanded_y,
        sample_weight=weights,
        **options,
    )
    expected = sm.GLM(proportions, sm.add_constant(X), sm.families.Binomial()).fit(cov_type="HC0")
    assert_allclose(summary.std_err, expected.bse * np.sqrt(300 / 299), rtol=1e-5)
