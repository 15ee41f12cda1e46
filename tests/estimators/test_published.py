"""The tables that R prints for five textbook data sets, at the default `tol`."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skl_torch_logreg import TorchLogisticClassifier, TorchOrdinalClassifier, summarize

HOUSING = ["Infl", "Type", "Cont"]
# The target, the factors, and the estimator.
MODELS = {
    "ucla_admissions": ("admit", ["rank"], TorchLogisticClassifier(C=np.inf)),
    "ucla_hsbdemo": ("prog", ["ses"], TorchLogisticClassifier(C=np.inf)),
    "ucla_ologit": (
        "apply",
        [],
        TorchOrdinalClassifier(C=np.inf, order=["unlikely", "somewhat likely", "very likely"]),
    ),
    "housing_polr": (
        "Sat",
        HOUSING,
        TorchOrdinalClassifier(C=np.inf, order=["Low", "Medium", "High"]),
    ),
    "housing_multinom": ("Sat", HOUSING, TorchLogisticClassifier(C=np.inf)),
    "sex2_firth": ("case", [], TorchLogisticClassifier(C=np.inf, firth=True)),
}


@pytest.fixture(scope="module")
def published_models(get_shared_path):
    return json.loads(get_shared_path("published.json").read_text())["models"]


def test_every_published_model_is_covered(published_models):
    assert set(published_models) == set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_r(name, published_models, get_shared_path):
    expected = published_models[name]
    target, factors, model = MODELS[name]
    table = pd.read_csv(get_shared_path(expected["file"]))
    y = table[target]
    weights = table.get("Freq")
    terms = [term.replace("(Intercept)", "intercept") for term in expected["terms"]]
    encoded = pd.get_dummies(table, columns=factors, prefix_sep="")
    X = encoded[[term for term in terms if term != "intercept"]]
    options = {} if weights is None else {"weight_type": "frequency"}
    if "classes" in expected:
        (options["reference"],) = set(y) - set(expected["classes"])
        terms = [(label, term) for label in expected["classes"] for term in terms]

    summary = summarize(model.fit(X, y, weights), X, y, sample_weight=weights, **options)

    frame = summary.to_frame()
    slopes = frame.loc[terms]
    thresholds = frame.drop(terms)
    for key, actual in {
        "coef": slopes["coef"],
        "se": slopes["std_err"],
        "thresholds": thresholds["coef"],
        "threshold_se": thresholds["std_err"],
    }.items():
        if key in expected:
            assert_allclose(actual, np.ravel(expected[key]), rtol=0, atol=1e-3, err_msg=key)
    for key in {"deviance", "null_deviance", "aic", "loglik"} & set(expected):
        actual = summary.log_likelihood if key == "loglik" else getattr(summary, key)
        printed_digits = len(str(expected[key]).partition(".")[2])
        assert actual == pytest.approx(expected[key], abs=max(1e-3, 0.5 * 10**-printed_digits))
