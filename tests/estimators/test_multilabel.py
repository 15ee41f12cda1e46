"""One binary model for each label, or for each class against the rest."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import fit_sklearn_reference, simulate
from sklearn import linear_model
from sklearn.model_selection import cross_val_score
from sklearn.multiclass import OneVsRestClassifier

from skl_torch_logreg import LogisticRegression, SeparationWarning, summarize

METHODS = ("predict", "predict_proba", "decision_function")


def make_multilabel_problem(n_labels=4, **simulate_params):
    logits = [
        simulate(200, 5, **simulate_params)[0] @ np.roll([2, 1, 0, 0, -1], shift)
        for shift in range(n_labels)
    ]
    noise = np.random.default_rng(1).logistic(size=(200, n_labels))
    return simulate(200, 5, **simulate_params)[0], (np.transpose(logits) + noise > 0.5).astype(int)


def make_multilabel_model(**params):
    return LogisticRegression(target_type="multilabel", **params)


def make_ovr_reference(**params):
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **params)
    return OneVsRestClassifier(reference)


@pytest.mark.parametrize("n_labels", [2, 4])
@pytest.mark.parametrize("params", [{}, {"class_weight": "balanced", "fit_intercept": False}])
@pytest.mark.parametrize("convert_labels", [np.asarray, sp.csr_array, pd.DataFrame, np.bool_])
def test_multilabel_matches_one_vs_rest(convert_labels, params, n_labels):
    X, Y = make_multilabel_problem(n_labels)
    model, expected = (
        make_multilabel_model(**params).fit(X, convert_labels(Y)),
        make_ovr_reference(**params).fit(X, Y),
    )
    for name in METHODS:
        assert_allclose(getattr(model, name)(X), getattr(expected, name)(X), atol=1e-5)
    assert_array_equal(model.classes_, expected.classes_)
    assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))
    assert model.score(X, Y) == expected.score(X, Y)
    assert model.n_iter_.shape == (n_labels,) and model.optimality_gap_ < 1e-6


@pytest.mark.parametrize("params", [{}, {"class_weight": "balanced"}])
def test_ovr_matches_one_vs_rest(params):
    X, y = simulate(200, 4, 4)
    y = np.array(list("dcba"))[y]
    model = LogisticRegression(multi_class="ovr", **params).fit(X, y)
    expected = make_ovr_reference(**params).fit(X, y)
    assert_array_equal(model.predict(X), expected.predict(X))
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-5)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))


def test_ovr_applies_the_class_weight_of_each_row():
    X, y = simulate(200, 4, 3)
    model = LogisticRegression(multi_class="ovr", class_weight={0: 5, 1: 1, 2: 2}).fit(X, y)
    assert_allclose(
        model.coef_[1], fit_sklearn_reference(X, y == 1, np.array([5, 1, 2])[y]).coef_[0], atol=1e-5
    )


def test_other_values_of_multi_class():
    X, y = simulate(200, 4, 3)
    for target, name in ((y, "multinomial"), (y, "deprecated"), (y > 0, "ovr")):
        expected = LogisticRegression().fit(X, target).predict_proba(X)
        model = LogisticRegression(multi_class=name).fit(X, target)
        assert_array_equal(model.predict_proba(X), expected)
    # A softmax over two classes has the coefficients w / 2 and -w / 2, so half the L2 penalty.
    softmax = LogisticRegression(multi_class="multinomial", C=0.05).fit(X, y > 0)
    assert_allclose(softmax.coef_, fit_sklearn_reference(X, y > 0, C=0.1).coef_, atol=1e-6)


@pytest.mark.parametrize("n_varying", [0, 1, 3])
def test_constant_labels_have_probability_zero_or_one(n_varying):
    X, Y = make_multilabel_problem(3)
    sample_weight = np.r_[0, np.ones(199)]
    Y = np.c_[Y[:, :n_varying], np.zeros(200), np.ones(200), 1 - sample_weight]
    model = make_multilabel_model().fit(X, Y, sample_weight)
    assert_array_equal(model.predict_proba(X)[:, -3:], np.tile([0, 1, 0], (200, 1)))
    assert model.optimality_gap_ < 1e-6


def test_one_label_keeps_its_axis():
    X, Y = make_multilabel_problem(1)
    model = make_multilabel_model().fit(X, Y)
    assert {getattr(model, name)(X).shape for name in METHODS} == {(200, 1)}


@pytest.mark.parametrize("is_multilabel", [True, False])
def test_export_pickle_and_warm_start(is_multilabel):
    X, Y = make_multilabel_problem()
    X, y = pd.DataFrame(X, columns=list("abcde")), Y if is_multilabel else Y.sum(1)
    model = (
        make_multilabel_model() if is_multilabel else LogisticRegression(multi_class="ovr")
    ).fit(X, y)
    for converted_model in (model.to_sklearn(), model.net_, pickle.loads(pickle.dumps(model))):
        assert_allclose(converted_model.predict_proba(X), model.predict_proba(X))
        assert_array_equal(converted_model.predict(X), model.predict(X))
    assert_allclose(model.module_(torch.tensor(X.values)).detach(), model.decision_function(X))
    cold_start_n_iter = model.n_iter_.max()
    assert model.set_params(warm_start=True).fit(X, y).n_iter_.max() < cold_start_n_iter
    net = model.net_.set_params(max_epochs=1).partial_fit(X, y)
    assert np.isfinite(net.history[-1, "train_loss"])


def test_lasso_on_sparse_rows_and_model_selection():
    X, Y = make_multilabel_problem(density=0.6)
    model = make_multilabel_model(l1_ratio=1, C=0.2).fit(X, Y)
    single_label_model = LogisticRegression(l1_ratio=1, C=0.2).fit(X, Y[:, 2])
    assert_allclose(model.coef_[2], single_label_model.coef_[0], atol=1e-5)
    for scoring in ("roc_auc", "f1_micro"):
        expected = cross_val_score(make_ovr_reference(), X, Y, scoring=scoring)
        assert_allclose(cross_val_score(make_multilabel_model(), X, Y, scoring=scoring), expected)


def test_warning_names_the_label():
    X, Y = make_multilabel_problem()
    Y[:, 2] = X[:, 0] > 0
    with pytest.warns(SeparationWarning, match="In label 2: "):
        make_multilabel_model(C=np.inf).fit(X, Y)


def test_invalid_usage_raises():
    X, Y = make_multilabel_problem()
    for call, message in (
        (lambda: LogisticRegression().fit(X, Y), "target_type='multilabel'"),
        (lambda: make_multilabel_model().fit(X, Y[:, 0]), "matrix of zeros and ones"),
        (lambda: make_multilabel_model().fit(X, Y * 2), "only 0 and 1, but it holds 2"),
        (lambda: make_multilabel_model().fit(X, Y[1:]), "inconsistent numbers"),
        (lambda: make_multilabel_model().fit(X * np.nan, Y * 0), "contains NaN"),
        (lambda: make_multilabel_model().partial_fit(X, Y), "partial_fit fits one model"),
        (lambda: summarize(make_multilabel_model().fit(X, Y), X, Y), "one label at a time"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
