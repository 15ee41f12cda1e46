"""Data for the benchmarks: bundled with scikit-learn, simulated, downloaded, or the user's own."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder, scale


def bundled(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return scale(X), y


def correlated(n_rows, n_features, n_classes=2, dtype=np.float64, useful_fraction=1.0):
    """Standardised columns that share a few common factors, as real measurements do."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_features))
    X += rng.standard_normal((n_rows, 8)) @ rng.normal(0, 0.5, (8, n_features))
    X /= X.std(0)
    return X.astype(dtype, copy=False), _labels(X, n_classes, rng, useful_fraction)


def independent(n_rows, n_features):
    """The easiest case for a solver without a preconditioner."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_features))
    return X, _labels(X, 2, rng)


def hidden_layer(n_rows, n_features, n_classes):
    """Rectified projections of overlapping clusters, which a linear model can just separate."""
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=n_rows)
    latent = 0.5 * rng.standard_normal((n_classes, 40))[y] + rng.standard_normal((n_rows, 40))
    X = latent @ rng.standard_normal((40, n_features)) + rng.normal(0, 2, (n_rows, n_features))
    return np.maximum(X, 0).astype(np.float32), y


def one_hot(n_rows, n_levels=(3, 5, 8, 12, 20, 50)):
    """A dense table of six numbers and some categories, many of whose levels are rare."""
    rng = np.random.default_rng(0)
    codes = np.column_stack([rng.geometric(min(0.6, 4 / n), n_rows) % n for n in n_levels])
    indicators = OneHotEncoder(sparse_output=False).fit_transform(codes)
    X = np.hstack([rng.standard_normal((n_rows, 6)), indicators])
    return X, _labels(X, 2, rng)


def text_like(n_rows, n_words, n_classes=2, length=80):
    """tf-idf of documents whose words follow Zipf's law."""
    rng = np.random.default_rng(0)
    words = (n_words ** rng.random(n_rows * length)).astype(np.int32)
    documents = np.arange(n_rows, dtype=np.int32).repeat(length)
    counts = coo_array((np.ones(len(words)), (documents, words)), (n_rows, n_words)).tocsr()
    X = TfidfTransformer().fit_transform(counts)
    return X, _labels(X, n_classes, rng, useful_fraction=0.2)


def _labels(X, n_classes, rng, useful_fraction=1.0):
    """Drawn from a logistic model."""
    is_useful = rng.random((X.shape[1], 1)) < useful_fraction
    scores = X @ (rng.standard_normal((X.shape[1], n_classes)) * is_useful)
    scores = 2 * (scores - scores.mean(0)) / scores.std(0)
    return (scores + rng.gumbel(size=scores.shape)).argmax(1)


def adult():
    """Becker and Kohavi's census table, from OpenML."""
    return encode_table(*datasets.fetch_openml("adult", version=2, return_X_y=True))


def fashion():
    """The first 20,000 images of Xiao, Rasul and Vollgraf's Fashion-MNIST, from OpenML."""
    X, y = datasets.fetch_openml("Fashion-MNIST", version=1, return_X_y=True, as_frame=False)
    return X[:20_000].astype(np.float32) / 255, y[:20_000].astype(int)


def newsgroups():
    """Lang's 20 newsgroups, as tf-idf."""
    texts, y = datasets.fetch_20newsgroups(return_X_y=True)
    return TfidfVectorizer(min_df=2).fit_transform(texts), y


def white_wine():
    """Cortez and others' ratings of white wines, from OpenML."""
    return encode_table(*datasets.fetch_openml("wine-quality-white", version=1, return_X_y=True))


def from_csv(path):
    """The last column is the target."""
    table = pd.read_csv(path)
    return encode_table(table.iloc[:, :-1], table.iloc[:, -1])


def from_npz(path):
    """Arrays named X and y. Half-precision features are widened to float32."""
    with np.load(path) as arrays:
        X = arrays["X"]
        return X.astype(np.promote_types(X.dtype, np.float32)), arrays["y"]


def encode_table(features, target):
    """Numbers are standardised, text is one-hot encoded, and the sorted labels are numbered."""
    numbers = features.select_dtypes("number")
    X = pd.get_dummies(features.assign(**(numbers - numbers.mean()) / numbers.std()))
    return np.ascontiguousarray(X.to_numpy(float)), np.unique(target, return_inverse=True)[1]
