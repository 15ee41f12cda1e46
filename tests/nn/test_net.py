"""`net_` is a working skorch net, whose module is synchronized with the estimator."""

import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate, simulate_ordinal
from sklearn.base import clone
from sklearn.metrics import log_loss
from skorch.callbacks import EpochScoring, EpochTimer

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchLogisticClassifierCV, TorchOrdinalClassifier

MODELS = {
    "binary": (Classifier(C=0.01), simulate(200, 4)),
    "multinomial": (Classifier(C=0.01), simulate(200, 4, 3)),
    "ordinal": (TorchOrdinalClassifier(C=0.01), simulate_ordinal(200, 4)),
    "two levels": (TorchOrdinalClassifier(C=0.01), simulate_ordinal(200, 4, 2)),
    "cross-validated": (TorchLogisticClassifierCV(Cs=[0.01]), simulate(200, 4)),
    "with callbacks": (Classifier(C=0.01, callbacks=[EpochTimer()]), simulate(200, 4)),
    "adam": (Classifier(C=0.01, solver="adam", lr=0.02, callbacks=[EpochTimer()]), simulate(99, 4)),
}


@pytest.fixture(params=MODELS)
def fitted_case(request):
    model, (X, y) = MODELS[request.param]
    return clone(model).fit(X, y), X, y


@pytest.mark.parametrize("leading_shape", [(), (1,), (5, 1), (5, 7), (0,)])
def test_module_keeps_the_leading_axes(fitted_case, leading_shape):
    model, X, _ = fitted_case
    n_rows, expected = int(np.prod(leading_shape)), model.decision_function(X)
    logits = model.module_(torch.tensor(X[:n_rows]).view(*leading_shape, 4)).detach().numpy()
    assert logits.shape == leading_shape + expected.shape[1:]
    assert_allclose(logits.ravel(), expected[:n_rows].ravel())
    assert "in_features=4" in repr(model.module_)


@pytest.mark.parametrize("copy_net", [deepcopy, clone, lambda net: pickle.loads(pickle.dumps(net))])
def test_copy_of_the_net_continues_training(fitted_case, copy_net):
    model, X, y = fitted_case
    initial_probabilities, net = model.predict_proba(X), copy_net(model.net_)
    net.set_params(lr=0.05, max_epochs=5, batch_size=50).partial_fit(X, y)
    assert net.optimizer_.param_groups[0]["lr"] == 0.05
    assert log_loss(y, net.predict_proba(X)) < log_loss(y, initial_probabilities) - 0.005
    assert net.history[-1, "train_loss"] < net.history[-5, "train_loss"]
    assert_array_equal(model.predict_proba(X), initial_probabilities)


@pytest.mark.parametrize("convert_input", [np.float32, pd.DataFrame, sp.csr_array, torch.tensor])
def test_net_accepts_the_estimators_input_types(convert_input):
    X, y = simulate(200, 4, 3)
    string_labels = np.array(["b", "c", "a"])[y]
    net = deepcopy(Classifier(C=0.001).fit(X, string_labels).net_)
    scorer = EpochScoring("accuracy", on_train=True)
    net.set_params(optimizer__momentum=0.9, callbacks=[scorer])
    net.initialize_callbacks().partial_fit(convert_input(X), pd.Series(string_labels))
    assert net.history[-1, "accuracy"] == net.score(convert_input(X), string_labels) > 0.6
    assert net.forward(convert_input(X)).shape == (200, 3)
    with pytest.raises(ValueError, match=r"not in classes: \['z'\]"):
        net.partial_fit(X[:2], ["a", "z"])


@pytest.mark.parametrize("is_pickled", [False, True])
def test_load_params_updates_the_estimator(fitted_case, is_pickled, tmp_path):
    model, X, y = fitted_case
    source_model = clone(model).fit(-X, y)
    source_model.net_.save_params(f_params=tmp_path / "params", f_history=tmp_path / "history")
    model = pickle.loads(pickle.dumps(model)) if is_pickled else model
    net = model.net_
    net.load_params(f_params=tmp_path / "params", f_history=tmp_path / "history")
    for loaded_model in (pickle.loads(pickle.dumps(model)), model):
        assert_array_equal(loaded_model.coef_, source_model.coef_)
        assert_array_equal(loaded_model.predict_proba(X), source_model.predict_proba(X))
        assert loaded_model.history_ == source_model.history_
        assert np.isnan(loaded_model.optimality_gap_)
    assert model.net_ is net


def test_estimator_and_module_synchronize_to_the_latest_change():
    model = TorchOrdinalClassifier().fit(*simulate_ordinal(200, 2, 3))
    module = model.module_
    module.bias.data = torch.tensor([1.0, -1.0], dtype=torch.float64)
    model.coef_ = np.array([2.0, 3.0])
    model.thresholds_[1] += 4
    assert model.thresholds_.tolist() == [-1, 5]
    assert model.module_ is module
    assert [parameter.tolist() for parameter in module.parameters()] == [[[2, 3]], [1, -5]]
