"""Probe every layer of DistilGPT-2 for 12 concepts, under 4 penalties, in one `fit_many` call.

Usage: python layer_probes.py [--training-tokens 1536] [--baseline-tol 1e-4]

It needs `transformers`, which downloads the model. The text is Python's language reference.
"""

import argparse
import re
import time
from itertools import product
from pydoc_data.topics import topics

import numpy as np
import torch
from matplotlib import pyplot as plt
from sklearn import linear_model
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, AutoTokenizer

from skl_torch_logreg import LogisticRegression, fit_many

MODEL_NAME = "distilbert/distilgpt2"
CONTEXT_LENGTH = 64
ALPHAS = [1000.0, 100.0, 10.0, 1.0]
OFFSETS = {"Previous": -1, "Current": 0, "Next": 1}
PREDICATES = {
    "stop word": lambda token: token.strip().lower() in ENGLISH_STOP_WORDS,
    "punctuation": lambda token: not re.search(r"\w", token),
    "starts a word": lambda token: token.startswith(" "),
    "over 5 letters": lambda token: len(token.strip()) > 5,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--training-tokens", type=int, default=1536)
parser.add_argument("--baseline-tol", type=float, default=1e-4, help="scikit-learn's tol")
arguments = parser.parse_args()
context_count = arguments.training_tokens // CONTEXT_LENGTH
if not 2 <= context_count <= 100:
    parser.error(f"--training-tokens must be from {2 * CONTEXT_LENGTH} to {100 * CONTEXT_LENGTH}.")

# Each context is a run of tokens from a distinct paragraph. Half of the contexts train the probes,
# a quarter select the penalty, and a quarter measure the accuracy.
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
paragraphs = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
encoded = tokenizer(sorted(paragraphs), truncation=True, max_length=CONTEXT_LENGTH + 2).input_ids
contexts = np.array([ids for ids in encoded if len(ids) == CONTEXT_LENGTH + 2])
contexts = np.random.default_rng(0).permutation(contexts)[: 2 * context_count]
row_count = context_count * CONTEXT_LENGTH
train, validation, test = np.split(np.arange(2 * row_count), [row_count, 3 * row_count // 2])

# The first and last tokens of a context are only the neighbours of the probed tokens.
with torch.inference_mode():
    network = AutoModel.from_pretrained(MODEL_NAME)
    states = network(torch.from_numpy(contexts), output_hidden_states=True).hidden_states
layers = [state[:, 1:-1].flatten(0, 1).numpy() for state in states]
layers = [StandardScaler().fit(X[train]).transform(X) for X in layers]
tokens = np.array([[tokenizer.decode([token_id]) for token_id in ids] for ids in contexts])
concepts = [
    np.roll(np.vectorize(predicate)(tokens), -offset, axis=1)[:, 1:-1].ravel()
    for offset, predicate in product(OFFSETS.values(), PREDICATES.values())
]

# Problems that hold the same matrix object share their products with it.
training_layers = [X[train] for X in layers]
problems = list(product(training_layers, [y[train] for y in concepts], ALPHAS))
matrices, targets, alphas = zip(*problems, strict=True)
estimators = [LogisticRegression(alpha=alpha) for alpha in alphas]

# An untimed call on one layer imports the solvers and loads any cached kernels.
first_layer = slice(len(concepts) * len(ALPHAS))
fit_many(estimators[first_layer], matrices[first_layer], targets[first_layer])

start = time.process_time()
probes = fit_many(estimators, matrices, targets)
seconds = time.process_time() - start

start = time.process_time()
baseline_probes = [
    linear_model.LogisticRegression(alpha=alpha, tol=arguments.baseline_tol, max_iter=1000).fit(
        X, y
    )
    for X, y, alpha in problems
]
baseline_seconds = time.process_time() - start


def compute_test_accuracies(models):
    """By layer and concept, at the penalty with the best validation accuracy."""
    pairs = zip(models, product(layers, concepts, ALPHAS), strict=True)
    is_correct = np.array([model.predict(X) == y for model, (X, y, _) in pairs])
    is_correct = is_correct.reshape(len(layers), len(concepts), len(ALPHAS), -1)
    best = is_correct[..., validation].mean(-1).argmax(-1, keepdims=True)
    return np.take_along_axis(is_correct[..., test].mean(-1), best, -1)[..., 0]


def compute_objective(model, X, y, alpha):
    losses = np.logaddexp(0, np.where(y, -1, 1) * model.decision_function(X).astype(float))
    return losses.sum() + alpha / 2 * np.square(model.coef_, dtype=float).sum()


objectives, baseline_objectives = (
    np.array(
        [
            compute_objective(model, *problem)
            for model, problem in zip(models, problems, strict=True)
        ]
    )
    for models in (probes, baseline_probes)
)
excess = baseline_objectives / objectives - 1
accuracies = compute_test_accuracies(probes)
print(f"Probes: {len(probes)}, each on {row_count:,} tokens of {layers[0].shape[1]} features")
print(f"CPU seconds of fit_many: {seconds:.2f}")
print(f"CPU seconds of a scikit-learn loop: {baseline_seconds:.2f}")
print(f"Speedup: {baseline_seconds / seconds:.1f}")
print(f"Largest excess of our objective: {max(-excess.min(), 0):.4%}")
print(f"Largest excess of scikit-learn's objective: {max(excess.max(), 0):.4%}")
print(f"Mean test accuracy: {accuracies.mean():.1%}")
print(f"Mean test accuracy of scikit-learn: {compute_test_accuracies(baseline_probes).mean():.1%}")

figure, axes = plt.subplots(1, len(OFFSETS), sharey=True, figsize=(11, 4), layout="constrained")
for ax, name, curves in zip(axes, OFFSETS, np.hsplit(accuracies, len(OFFSETS)), strict=True):
    print(f"{name} token, by layer:", *(f"{accuracy:.1%}" for accuracy in curves.mean(1)))
    ax.plot(curves, marker="o", label=list(PREDICATES))
    ax.set(title=f"{name} token", xlabel="Layer (0 is the embedding)")
axes[0].set_ylabel("Test accuracy")
axes[1].legend()
figure.savefig("layer_probes.png")
print("Saved layer_probes.png")
