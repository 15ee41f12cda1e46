"""Groups and priors for the columns of a `OneHotEncoder`, which vary between folds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler

from skl_torch_logreg import Formula, TorchLogisticClassifier, TorchLogisticClassifierCV


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(list("abc"), 150) for name in ("job", "home")})
    frame["age"] = rng.normal(size=150)
    frame["is_rich"], frame["is_old"] = rng.integers(2, size=(2, 150))
    frame.loc[0, "job"] = "rare"
    return frame, rng.random(150) < 0.25 + 0.5 * (frame["job"] == "a")


def create_encoder():
    return OneHotEncoder(sparse_output=False, handle_unknown="ignore")


def create_pipeline(*steps):
    return make_pipeline(*steps).set_output(transform="pandas")


def get_source_column(name):
    return name.rpartition("_")[0] or name


@pytest.mark.parametrize("has_prefixes", [True, False])
@pytest.mark.parametrize(
    "parts",
    [
        [("encoder", create_encoder(), ["job", "home"])],
        [("spline", SplineTransformer(), ["age"])],
        [("formula", Formula("bs(age, df=4)"), ["age"]), ("encoder", create_encoder(), ["job"])],
    ],
)
@pytest.mark.parametrize(
    "model", [TorchLogisticClassifier(l1_ratio=1), TorchLogisticClassifierCV(l1_ratios=[1])]
)
def test_terms_raises_if_it_would_miss_encoded_columns(table, parts, has_prefixes, model):
    transformer = ColumnTransformer(parts, verbose_feature_names_out=has_prefixes)
    model.set_params(feature_groups="terms")
    with pytest.raises(ValueError, match=r"feature_groups='terms' would .* Pass a function"):
        create_pipeline(transformer, StandardScaler(), model).fit(*table)


def test_terms_accepts_binary_columns_with_a_common_prefix(table):
    formula = Formula("job + is_rich + is_old")
    coefs = [
        create_pipeline(formula, TorchLogisticClassifier(l1_ratio=1, feature_groups=groups))
        .fit(*table)[-1]
        .coef_
        for groups in ("terms", [0, 0, 0, 1, 2])
    ]
    assert_array_equal(*coefs)


def test_functions_apply_to_a_fold_that_lacks_a_level(table):
    frame, y = table[0][["job", "home"]], table[1]
    priors = {"job_rare": 0.5, "home_b": 0.1}
    model = TorchLogisticClassifier(
        alpha=4, l1_ratio=1, feature_groups=get_source_column, prior_coef=priors.get
    )
    pipeline = create_pipeline(create_encoder(), model)
    results = cross_validate(pipeline, frame, y, cv=KFold(3), return_estimator=True)
    assert [fitted[-1].n_features_in_ for fitted in results["estimator"]] == [6, 7, 7]
    for fitted, (rows, _) in zip(results["estimator"], KFold(3).split(frame), strict=True):
        X = fitted[0].transform(frame.iloc[rows])
        groups = np.repeat([0, 1], list(map(len, fitted[0].categories_)))
        prior = 0.5 * (X.columns == "job_rare") + 0.1 * (X.columns == "home_b")
        expected = TorchLogisticClassifier(
            alpha=4, l1_ratio=1, feature_groups=groups, prior_coef=prior
        )
        assert_allclose(fitted[-1].coef_, expected.fit(X, y.iloc[rows]).coef_, atol=1e-12)


def test_errors_name_the_remedy(table):
    frame, y = table[0][["job"]][1:], table[1][1:]
    model = TorchLogisticClassifier(feature_groups={"job_rare": "job"})
    with pytest.raises(ValueError, match=r"not in X: \['job_rare'\].*pass a function"):
        create_pipeline(create_encoder(), model).fit(frame, y)
    model.set_params(feature_groups=get_source_column)
    with pytest.raises(ValueError, match=r"function as feature_groups needs the names.*set_output"):
        make_pipeline(create_encoder(), model).fit(frame, y)
