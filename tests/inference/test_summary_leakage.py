"""A Pipeline step that learns from y is detected by its behaviour."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_X_y

from skl_torch_logreg import Formula, LogisticRegression, summarize


class Identity(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.is_fitted_ = True
        return self

    def transform(self, X):
        return X


class WeightOfEvidence:
    """Has neither tags nor `get_params`, and aligns y with X by their pandas index."""

    def fit(self, X, y):
        rates = y.groupby(X["bin"]).mean()
        self.evidence_ = np.log(rates / (1 - rates))
        return self

    def transform(self, X):
        return X["bin"].map(self.evidence_).to_frame()


class OptionalEncoder(Identity):
    """Is unsupervised if y is None."""

    def fit(self, X, y=None):
        self.encoder_ = Identity() if y is None else WeightOfEvidence().fit(X, y)
        return self

    def transform(self, X):
        return self.encoder_.transform(X)


class BestColumn(Identity):
    def fit(self, X, y):
        self.column_ = X.corrwith(y).abs().idxmax()
        return self

    def transform(self, X):
        return sparse.csr_array(X[[self.column_]].to_numpy(float))


class UnseededNoise(Identity):
    def fit(self, X, y=None):
        self.offset_ = np.random.default_rng().normal()
        return self

    def transform(self, X):
        return X + self.offset_


class ValidatingNoise(UnseededNoise):
    """Reads y only to validate it."""

    def __init__(self, source="global", random_state=None):
        self.source = source
        self.random_state = random_state

    def fit(self, X, y):
        check_X_y(X, y)
        seed = self.random_state if self.source == "parameter" else None
        rng = np.random if self.source == "global" else np.random.default_rng(seed)
        self.offset_ = rng.normal()
        return self


class RequiresMetadata(Identity):
    def fit(self, X, y=None, *, site):
        return super().fit(X)


def simulate_noise(seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"bin": rng.integers(10, size=500), "age": rng.normal(size=500)})
    return X, pd.Series(rng.integers(2, size=500))


def fit_and_summarize(*steps, seed=0):
    X, y = simulate_noise(seed)
    return summarize(make_pipeline(*steps, LogisticRegression(alpha=0)).fit(X, y), X, y)


@pytest.mark.parametrize("step_type", [WeightOfEvidence, OptionalEncoder, BestColumn])
def test_a_supervised_step_without_tags_raises_for_every_seed(step_type):
    for seed in range(20):
        with pytest.raises(ValueError, match=f"{step_type.__name__} learns from y, so"):
            fit_and_summarize(step_type(), seed=seed)


@pytest.mark.parametrize(
    "steps",
    [
        [Identity(), OptionalEncoder(), StandardScaler()],
        [make_pipeline(Identity(), "passthrough", OptionalEncoder())],
        [make_union(Identity(), OptionalEncoder())],
        [make_column_transformer((Identity(), ["age"]), (OptionalEncoder(), ["bin"]))],
        [make_column_transformer(("drop", [1]), remainder=make_pipeline(OptionalEncoder()))],
    ],
)
def test_a_nested_supervised_step_raises_with_its_name(steps):
    with pytest.raises(ValueError, match="OptionalEncoder learns from y, so"):
        fit_and_summarize(*steps)


@pytest.mark.parametrize(
    "step", [Identity(), UnseededNoise(), ValidatingNoise("global"), ValidatingNoise("parameter")]
)
def test_an_unsupervised_step_is_accepted_without_side_effects(step):
    X, y = simulate_noise()
    model = make_pipeline(step, LogisticRegression(alpha=0)).fit(X, y)
    state = pickle.dumps((model, np.random.get_state(), X, y))
    assert np.isfinite(summarize(model, X, y).std_err).all()
    assert pickle.dumps((model, np.random.get_state(), X, y)) == state


def test_an_inconclusive_test_names_the_remedy():
    with pytest.raises(ValueError, match=r"two fits to the same data differ.*FrozenEstimator"):
        fit_and_summarize(ValidatingNoise("unseeded"))
    X, y = simulate_noise()
    model = make_pipeline(RequiresMetadata(), LogisticRegression(alpha=0))
    with pytest.raises(ValueError, match=r"cannot test.*site.*FrozenEstimator"):
        summarize(model.fit(X, y, requiresmetadata__site=1), X, y)
    assert len(fit_and_summarize(FrozenEstimator(model[0])).terms) == 3


def test_library_steps_are_not_refitted(spy):
    X, y = simulate_noise()
    model = make_pipeline(Formula("age"), StandardScaler(), LogisticRegression(alpha=0)).fit(X, y)
    calls = [spy(step_type, "fit_transform") for step_type in (Formula, StandardScaler)]
    summarize(model, X, y)
    assert calls == [[], []]
