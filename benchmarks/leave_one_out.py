"""`cv="approximate_loo"` against our own five folds, and its error at the best penalty.

Both searches try the default ten ridge penalties. The reference is the log loss of exact refits.
Up to 2,000 rows, each refit omits one row. On more, each omits a random 1% of the rows, which
overstates the leave-one-out loss by about 0.5% on text. The refits stop at `--timeout`, and the
error is then that of the omitted rows, with its standard error.
"""

import time
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import problems
from harness import command_line, duration, print_setting, print_table, seconds, size_of, speed_up
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfTransformer

from skl_torch_logreg import TorchLogisticClassifier, TorchLogisticClassifierCV

BUNDLED = "wine", "breast_cancer", "digits"
ROWS = *BUNDLED, "adult", "newsgroups_binary", "newsgroups"
_MAX_SINGLE_ROW_REFITS, _FOLD_COUNT = 2000, 100


def load_table(name, args):
    if name in BUNDLED:
        return problems.bundled(name)
    if name == "adult":
        return problems.from_csv(args.adult) if args.adult else problems.adult()
    X, y = read_word_counts(args.newsgroups) if args.newsgroups else problems.newsgroups()
    return X, (y >= 10).astype(int) if name == "newsgroups_binary" else y


def read_word_counts(path):
    with np.load(path) as arrays:
        parts = arrays["data"].astype(float), arrays["indices"], arrays["indptr"]
        counts, y = csr_array(parts, tuple(arrays["shape"])), arrays["y"]
    return TfidfTransformer().fit_transform(counts), y


def compute_row_losses(model, X, y):
    return -model.predict_log_proba(X)[np.arange(len(y)), y]


def estimate_row_losses(X, y, alpha):
    """A scorer receives the leave-one-out logits. Its last call has the final ones."""
    calls = []

    def record_losses(classifier, logits, y):
        calls.append(compute_row_losses(classifier, logits, y))
        return -calls[-1].mean()

    search = TorchLogisticClassifierCV(cv="approximate_loo", alphas=[alpha], device="cpu")
    search.set_params(scoring=record_losses).fit(X, y)
    return calls[-1]


def refit_row_losses(X, y, alpha, timeout):
    """NaN for the rows that no refit omitted before `timeout`."""
    model = TorchLogisticClassifier(alpha=alpha, warm_start=True, device="cpu").fit(X, y)
    fold_count = len(y) if len(y) <= _MAX_SINGLE_ROW_REFITS else _FOLD_COUNT
    folds = np.random.default_rng(1).permutation(len(y)) % fold_count
    losses, deadline = np.full(len(y), np.nan), time.perf_counter() + timeout
    for fold_index in range(fold_count):
        is_omitted = folds == fold_index
        refit = deepcopy(model).fit(X, y, sample_weight=1.0 - is_omitted)
        losses[is_omitted] = compute_row_losses(refit, X[is_omitted], y[is_omitted])
        if time.perf_counter() > deadline:
            break
    return losses


def format_error(estimates, references):
    is_refitted = ~np.isnan(references)
    estimates, references = estimates[is_refitted], references[is_refitted]
    ratio = estimates.sum() / references.sum()
    if is_refitted.all():
        return f"{ratio - 1:+.1%}"
    variance = (estimates - ratio * references).var() * (1 - is_refitted.mean()) / len(estimates)
    standard_error = variance**0.5 / references.mean()
    return f"{ratio - 1:+.1%} ± {standard_error:.1%} on {len(estimates):,} rows"


def compare_searches(name, X, y, timeout):
    times = []
    for cv in (5, "approximate_loo"):
        create_search = partial(TorchLogisticClassifierCV, cv=cv, device="cpu")
        create_search(alphas=[1e4, 1e3]).fit(X, y)  # loads the kernels
        search = create_search()
        times.append(seconds(partial(search.fit, X, y)))
    references = refit_row_losses(X, y, search.alpha_, timeout)
    error = format_error(estimate_row_losses(X, y, search.alpha_), references)
    return name, size_of(X, y), *map(duration, times), speed_up(times[1], times[0]), error


def main():
    parser = command_line(__doc__, ROWS)
    parser.add_argument("--adult", type=Path, help="a CSV file, instead of the download")
    parser.add_argument(
        "--newsgroups",
        type=Path,
        help="word counts as CSR arrays (data, indices, indptr, shape) and y, in an npz file",
    )
    parser.add_argument("--timeout", type=float, default=40, help="seconds for one table's refits")
    args = parser.parse_args()
    print_setting()
    print_table(
        ["Data", "Size", "`cv=5`", '`cv="approximate_loo"`', "Speed-up", "Error of the log loss"],
        (
            compare_searches(name, *load_table(name, args), args.timeout)
            for name in args.rows or ROWS
        ),
    )


if __name__ == "__main__":
    main()
