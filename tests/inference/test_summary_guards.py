"""A summary omits each value that would be invalid, or raises an error."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from test_summary import (
    COV_TYPES,
    FAMILIES,
    GROUPS,
    TABLE_X,
    TABLE_Y,
    create_covariance_options,
    fit_unpenalized,
    simulate_data,
)

from skl_torch_logreg import (
    SeparationWarning,
    TorchLogisticClassifier,
    TorchOrdinalClassifier,
    summarize,
)

LEVEL_INDICATORS = np.eye(3)[np.arange(300) % 3]


def get_term_names(terms):
    return {term[1] if isinstance(term, tuple) else term for term in terms}


def fit_separated(X, y, estimator_type=TorchLogisticClassifier):
    with pytest.warns(SeparationWarning):
        return fit_unpenalized(X, y, estimator_type)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
def test_only_a_full_one_hot_block_is_unidentified(estimator_type, class_count, cov_type):
    X, y = simulate_data(class_count)
    full = np.c_[X, LEVEL_INDICATORS]
    reduced = np.c_[X, LEVEL_INDICATORS[:, 1:]]
    actual = summarize(
        fit_unpenalized(full, y, estimator_type), full, y, **create_covariance_options(cov_type)
    )
    expected = summarize(
        fit_unpenalized(reduced, y, estimator_type),
        reduced,
        y,
        **create_covariance_options(cov_type),
    )
    frame = actual.to_frame()
    identified_terms = [
        term for term in actual.terms if get_term_names([term]) <= {"x0", "x1", "x2"}
    ]
    assert actual.unidentified == list(frame.drop(identified_terms).index)
    assert frame.drop(identified_terms).drop(columns="coef").isna().all(axis=None)
    assert_allclose(
        frame.loc[identified_terms, "std_err"],
        expected.to_frame().loc[identified_terms, "std_err"],
        1e-5,
    )
    assert actual.aic == pytest.approx(expected.aic)
    assert not actual.separated
    assert "Not identified" in repr(actual)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("compute_extra_column", "unidentified"),
    [
        (lambda X: 1e6 * X[:, 0], {"x0", "x3"}),
        (lambda X: X[:, 0] + 0.01 * X[:, 1], {"x0", "x1", "x3"}),
        (lambda X: 0 * X[:, 0], {"x3"}),
        (lambda X: 0 * X[:, 0] + 2000, {"intercept", "x3"}),
        (lambda X: X[:, 0] + 0.001 * np.cos(np.arange(300)), set()),
    ],
)
def test_only_the_collinear_terms_are_unidentified(compute_extra_column, unidentified, dtype):
    X, y = simulate_data()
    X = np.c_[X, compute_extra_column(X)].astype(dtype)
    summary = summarize(fit_unpenalized(X, y), X, y)
    assert set(summary.unidentified) == unidentified
    assert np.isnan(summary.std_err).sum() == len(unidentified)


def test_complete_separation_gives_no_std_errs():
    X = simulate_data()[0]
    y = X @ [1, -1, 0.5] > 0.2
    summary = summarize(fit_separated(X, y), X, y)
    assert summary.separated == summary.terms
    assert np.isnan(summary.std_err).all()


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
@pytest.mark.parametrize("spread", [0, 50])
def test_quasi_separation_preserves_other_std_errs(spread, estimator_type, class_count, cov_type):
    X, y = simulate_data(class_count)
    is_separated = (y == y.max()) & (np.arange(300) < 40)
    extended_X = np.c_[X, np.where(is_separated, 1 + spread * np.linspace(0, 1, 300), 0)]
    options = {"cov_type": cov_type}
    if class_count == 3:
        options["reference"] = 2
    actual = summarize(fit_separated(extended_X, y, estimator_type), extended_X, y, **options)
    X = X[~is_separated]
    y = y[~is_separated]
    expected = summarize(fit_unpenalized(X, y, estimator_type), X, y, **options).to_frame()
    assert get_term_names(actual.separated) == {"x3"}
    assert_allclose(actual.to_frame().drop(actual.separated)["std_err"], expected["std_err"], 1e-3)
    assert "Separated" in repr(actual)


def test_a_separated_reference_level_makes_the_intercept_separated():
    X, y = simulate_data()
    X = np.c_[X, LEVEL_INDICATORS[:, 1:]]
    y = np.where(LEVEL_INDICATORS[:, 0], 0, y)
    assert summarize(fit_separated(X, y), X, y).separated == ["intercept", "x3", "x4"]


def test_a_level_that_lacks_one_class_separates_only_that_contrast():
    X, y = simulate_data(3)
    X = np.c_[X, (y != 2) & (np.arange(300) < 60)]
    assert summarize(fit_separated(X, y), X, y).separated == [(2, "x3")]


def test_an_extreme_outlier_is_not_separation():
    X, y = simulate_data()
    expected = summarize(fit_unpenalized(X, y), X, y)
    X = np.r_[X, [[1e6, 0, 0]]]
    y = np.r_[y, 1]
    assert_allclose(summarize(fit_unpenalized(X, y), X, y).std_err, expected.std_err, rtol=1e-4)


def test_adult_with_its_collinear_and_separated_levels(get_shared_path):
    table = pd.read_csv(get_shared_path("adult.csv.gz")).iloc[:8000]
    y = table.pop("income")
    X = pd.get_dummies(table, drop_first=True, dtype=float)
    summary = summarize(fit_separated(X, y), X, y)
    dummies = X.loc[:, X.max() == 1]
    single_class_columns = [name for name in dummies if y[dummies[name] == 1].nunique() == 1]
    assert set(single_class_columns) <= {*summary.separated, *summary.unidentified}
    is_unseparated = (X[single_class_columns] == 0).all(axis=1)
    retained_X = X[is_unseparated].drop(columns=[*single_class_columns, "education-num"])
    Z = sm.add_constant(retained_X / retained_X.std())
    Z = Z.loc[:, abs(np.linalg.qr(Z, "r").diagonal()) > 1e-6]  # statsmodels needs full rank
    expected = sm.GLM(y[is_unseparated] == y.max(), Z, sm.families.Binomial()).fit()
    numeric = ["age", "fnlwgt", "capital-gain", "hours-per-week"]
    std_errs = summary.to_frame().loc[numeric, "std_err"]
    assert_allclose(std_errs, (expected.bse / retained_X.std())[numeric], rtol=1e-3)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"C": 1, "l1_ratio": 1}, {}, "L1.*Refit"),
        ({"C": 1, "l1_ratio": 0.5}, {}, "elastic-net"),
        ({"class_weight": "balanced"}, {}, "class_weight.*HC0"),
        ({"class_weight": {0: 2, 1: 2}, "C": 1}, {}, "class_weight"),
        ({"C": 1}, {"cov_type": "HC0"}, "maximum-likelihood"),
        ({"firth": True}, {"cov_type": "HC0"}, "maximum-likelihood"),
        ({"validation_fraction": 0.3, "random_state": 0}, {}, "validation_fraction"),
        ({"solver": "sgd", "max_iter": 1, "lr": 1e-3, "random_state": 0}, {}, "Mini-batch"),
        ({}, {"cov_type": "HC9"}, "cov_type must be"),
        ({}, {"weight_type": "survey"}, "weight_type must be"),
        ({}, {"ci": "bootstrap"}, "ci must be"),
        ({"C": 1}, {"ci": "profile"}, "ci='wald'"),
        ({}, {"ci": "profile", "cov_type": "HC0"}, "ci='wald'"),
        ({}, {"ci": "profile", "weight_type": "sampling"}, "ci='wald'"),
        ({"C": 1}, {"sample_weight": np.full(300, 1.001)}, "weight_type='frequency'"),
        ({}, {"strata": np.arange(300) > 0}, "Stratum False has only one"),
        ({}, {"strata": GROUPS, "weight_type": "frequency"}, "strata describe a survey"),
        ({}, {"strata": GROUPS, "cov_type": "HC3"}, "strata describe a survey"),
        ({}, {"strata": GROUPS[:9]}, "strata needs one label"),
        ({}, create_covariance_options("cluster", np.ones((300, 3))), "one label for each"),
        ({}, {"cov_type": "cluster"}, "require each other"),
        ({}, {"groups": np.arange(300)}, "require each other"),
        ({}, create_covariance_options("cluster", np.arange(5)), "one label for each"),
        ({}, create_covariance_options("cluster", np.zeros(300)), "at least 2 groups"),
        ({}, create_covariance_options("cluster", [np.nan, 1, 2] * 100), "missing"),
        ({}, create_covariance_options("cluster", [None, "a", "b"] * 100), "missing"),
        ({}, {"alpha": 95}, "alpha"),
        ({}, {"reference": 2}, "reference must be one of"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_unsupported_fits_and_options_raise(params, options, message, dtype):
    X, y = simulate_data()
    model = fit_unpenalized(X.astype(dtype), y, **params)
    with pytest.raises(ValueError, match=message):
        summarize(model, X.astype(dtype), y, **options)


@pytest.mark.parametrize("C", [np.inf, 1.0])
@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
def test_other_data_raises(estimator_type, class_count, C):
    X, y = simulate_data(class_count, 600)
    model = fit_unpenalized(X[:300], y[:300], estimator_type, C=C)
    for other_X, other_y, weights in [
        (X[300:], y[300:], None),
        (X, y, None),
        (X[:300] * 2, y[:300], None),
        (X[:300], y[:300] + 1, None),
        (X[:300], y[:300], 1 + y[:300]),
    ]:
        with pytest.raises(ValueError, match="not fitted to this data"):
            summarize(model, other_X, other_y, sample_weight=weights, weight_type="frequency")


def test_other_data_raises_where_the_curvature_is_zero():
    X = np.array([[-2.0], [-1], [1], [2]])
    y = np.array([0, 0, 1, 1])
    with pytest.raises(ValueError, match="not fitted to this data"):
        summarize(fit_separated(X, y), X * 1000, 1 - y)


def test_an_unconverged_fit_raises():
    X, y = simulate_data()
    with pytest.warns(ConvergenceWarning):
        model = fit_unpenalized(X, y, max_iter=0)
    with pytest.raises(ValueError, match="max_iter"):
        summarize(model, X, y)


def test_invalid_input_raises():
    X, y = simulate_data(3)
    model = fit_unpenalized(X, y)
    with pytest.raises(ValueError, match="reference must be one of"):
        summarize(model, X, y, reference="a")
    with pytest.raises(ValueError, match="features"):
        summarize(model, X[:, :2], y)
    with pytest.raises(ValueError, match="NaN"):
        summarize(model, np.where(X > 2, np.nan, X), y)
    with pytest.raises(ValueError, match=r"Got sklearn\."):
        summarize(LogisticRegression().fit(X, y), X, y)
    with pytest.raises(NotFittedError):
        summarize(TorchOrdinalClassifier(), X, y)


def test_a_covariance_too_large_for_memory_raises():
    X = sparse.hstack((sparse.csr_array(TABLE_X), sparse.csr_array((8, 999_999))), format="csr")
    with pytest.raises(ValueError, match=r"covariance matrix of 1,000,001 parameters.*GB"):
        summarize(fit_unpenalized(X, TABLE_Y, C=1), X, TABLE_Y)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize(("estimator_type", "class_count"), [FAMILIES[0], FAMILIES[2]])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_only_the_coefficient_at_a_bound_has_no_std_err(
    dtype, estimator_type, class_count, cov_type
):
    X, y = simulate_data(class_count)
    X = X.astype(dtype)
    options = create_covariance_options(cov_type)
    actual = summarize(
        fit_unpenalized(X, y, estimator_type, bounds={0: (0, None), 1: (0, None)}), X, y, **options
    )
    free_columns = X[:, [0, 2]]
    expected = summarize(
        fit_unpenalized(free_columns, y, estimator_type), free_columns, y, **options
    )
    assert actual.at_bound == ["x1"]
    assert_allclose(actual.std_err, np.insert(expected.std_err, -1, np.nan), rtol=1e-4)
    assert np.isnan(actual.lr_p_value)
    assert "at bound" in repr(actual)


def test_a_multinomial_contrast_is_at_a_bound_if_both_its_classes_are():
    X, y = simulate_data(3)
    summary = summarize(fit_unpenalized(X, y, bounds={0: (-0.5, 0.5)}), X, y)
    assert summary.at_bound == [(2, "x0")]
    assert np.isnan(summary.std_err).sum() == 1


@pytest.mark.parametrize("constant", [np.ones((300, 1)), LEVEL_INDICATORS])
@pytest.mark.parametrize(
    ("class_count", "params"),
    [(2, {}), (3, {}), (2, {"firth": True}), (2, {"bounds": {0: (1, 1)}})],
)
def test_columns_that_sum_to_one_are_an_intercept(class_count, params, constant):
    X, y = simulate_data(class_count)
    full = np.c_[X, constant]
    reduced = np.c_[X, constant[:, 1:]]
    actual = summarize(fit_unpenalized(full, y, fit_intercept=False, **params), full, y, ci="wald")
    expected = summarize(fit_unpenalized(reduced, y, **params), reduced, y, ci="wald")
    for name in ("null_deviance", "pseudo_r2", "lr_statistic", "lr_df"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-5)
    assert "no intercept" not in repr(actual)


@pytest.mark.parametrize("covariate_count", [0, 3])
@pytest.mark.parametrize(("estimator_type", "class_count"), FAMILIES)
@pytest.mark.parametrize("is_two_way", [False, True])
def test_cluster_indicators_have_no_std_errs(
    is_two_way, estimator_type, class_count, covariate_count
):
    X, y = simulate_data(class_count, 3000)
    site = np.arange(3000) % 20
    X = np.c_[X[:, :covariate_count], np.eye(20)[site, 1:]]
    groups = (site, np.arange(3000) // 30) if is_two_way else site
    summary = summarize(
        fit_unpenalized(X, y, estimator_type), X, y, **create_covariance_options("cluster", groups)
    )
    covariates = {f"x{j}" for j in range(covariate_count)}
    assert get_term_names(summary.too_few_clusters) == get_term_names(summary.terms) - covariates
    assert np.isnan(summary.std_err).sum() == len(summary.too_few_clusters)
    assert summary.term_tests()["p_value"].notna().sum() == covariate_count
    assert "Too few clusters" in repr(summary)


def test_an_indicator_of_two_clusters_has_a_std_err():
    X, y = simulate_data(row_count=3000)
    site = np.arange(3000) % 20
    X = np.c_[X, site == 0, site > 17]
    assert summarize(
        fit_unpenalized(X, y), X, y, **create_covariance_options("cluster", site)
    ).too_few_clusters == ["x3"]


def test_a_saturated_model_of_proportions_has_no_robust_errors():
    X = np.eye(3)[:, 1:]
    proportions = [0.2, 0.5, 0.6]
    model = fit_unpenalized(X, proportions, weights=[10, 20, 30], target_type="proportions")
    summary = summarize(model, X, proportions, sample_weight=[10, 20, 30], cov_type="HC0")
    assert summary.too_few_clusters == summary.terms
    with pytest.raises(ValueError, match="alone determines"):
        summarize(model, X, proportions, sample_weight=[10, 20, 30], cov_type="HC3")


def test_an_unordered_category_must_be_encoded():
    X, y = simulate_data()
    X = pd.DataFrame({"age": X[:, 0], "rank": pd.Categorical(1 + GROUPS % 3)})
    passthrough_transformer = make_column_transformer(
        (StandardScaler(), ["age"]), remainder="passthrough"
    )
    encoding_transformer = make_column_transformer((OneHotEncoder(drop="first"), ["rank"]))
    for steps in ([], [StandardScaler()], [passthrough_transformer]):
        model = make_pipeline(*steps, TorchLogisticClassifier(C=np.inf)).fit(X, y)
        with pytest.raises(ValueError, match="'rank' is an unordered category"):
            summarize(model, X, y)
    model = make_pipeline(encoding_transformer, TorchLogisticClassifier(C=np.inf)).fit(X, y)
    assert summarize(model, X, y).term_tests().loc["rank", "df"] == 2
    X["rank"] = X["rank"].cat.as_ordered()
    assert summarize(fit_unpenalized(X, y), X, y).terms == ["intercept", "age", "rank"]


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (TargetEncoder(), "TargetEncoder learns from y"),
        (make_column_transformer((make_pipeline(TargetEncoder()), [0])), "TargetEncoder"),
        (SelectKBest(k=1), "SelectKBest learns from y"),
    ],
)
def test_a_supervised_step_raises_with_its_name(step, name):
    X, y = simulate_data()
    model = make_pipeline(step, TorchLogisticClassifier(C=np.inf)).fit(X.round(), y)
    with pytest.raises(ValueError, match=name):
        summarize(model, X.round(), y)


def test_a_step_that_was_frozen_on_other_rows_is_accepted():
    X, y = simulate_data(row_count=600)
    selector = FrozenEstimator(SelectKBest(k=2).fit(X[300:], y[300:]))
    model = make_pipeline(selector, TorchLogisticClassifier(C=np.inf)).fit(X[:300], y[:300])
    assert summarize(model, X[:300], y[:300]).terms == ["intercept", "x0", "x1"]


def test_a_resampling_step_raises_with_its_name(import_or_skip):
    imblearn = import_or_skip("imblearn")
    sampler = imblearn.under_sampling.RandomUnderSampler()
    X, y = simulate_data()
    model = imblearn.pipeline.make_pipeline(sampler, TorchLogisticClassifier(alpha=0)).fit(X, y)
    with pytest.raises(ValueError, match="RandomUnderSampler resamples"):
        summarize(model, X, y)
