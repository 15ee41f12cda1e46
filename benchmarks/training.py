"""Mini-batch epochs against a stock skorch net, and the ordinal model against its baselines.

The ordinal baselines, statsmodels and mord, take part if they are installed. No fit has a penalty.
The gap is how far each ends from the best log-likelihood, which mord does not aim for.
"""

import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import problems
import torch
from harness import command_line, duration, print_setting, print_table, speed_up, warm_seconds
from scipy.special import expit
from skorch import NeuralNetClassifier

from skl_torch_logreg import TorchLogisticClassifier, TorchOrdinalClassifier

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}
N_EPOCHS = 5


def epoch_rows(solver):
    """An epoch's time is a fit's, set-up included, over its number of epochs."""
    for n_classes in (2, 10):
        X, y = problems.correlated(20_000, 50, n_classes, np.float32)
        for batch_size in (32, 128, 1024):
            shared = {"batch_size": batch_size, "device": "cpu", "verbose": 0}
            model = TorchLogisticClassifier(solver=solver, max_iter=N_EPOCHS, **shared)
            net = NeuralNetClassifier(
                torch.nn.Linear,
                module__in_features=X.shape[1],
                module__out_features=n_classes,
                criterion=torch.nn.CrossEntropyLoss,
                optimizer=OPTIMIZERS[solver],
                max_epochs=N_EPOCHS,
                train_split=None,
                iterator_train__shuffle=True,
                **shared,
            )
            times = [
                warm_seconds(partial(each.fit, X, y))[0] / len(each.history_)
                for each in (model, net)
            ]
            size = f"{len(X):,} x {X.shape[1]}, {n_classes} classes"
            yield solver, size, batch_size, *map(duration, times), speed_up(*times)


def fit_ours(X, y):
    model = TorchOrdinalClassifier(alpha=0, device="cpu").fit(X, y)
    return model.coef_, model.thresholds_


def fit_statsmodels(method, X, y):
    models = import_module("statsmodels.miscmodels.ordinal_model")
    model = models.OrderedModel(y, X, distr="logit")
    params = model.fit(method=method, maxiter=1000, disp=False, skip_hessian=True).params
    return params[: X.shape[1]], model.transform_threshold_params(params)[1:-1]


def fit_mord(X, y):
    model = import_module("mord").LogisticAT(alpha=0).fit(X, y)
    return model.coef_, model.theta_


def ordinal_loss(X, y, coef, thresholds):
    edges, scores = np.concatenate([[-np.inf], thresholds, [np.inf]]), X @ coef
    return -np.log(expit(edges[y + 1] - scores) - expit(edges[y] - scores)).sum()


def ordinal_rows(load):
    X, y = load()
    fits = {"TorchOrdinalClassifier": fit_ours}
    if find_spec("statsmodels"):
        for method in ("bfgs", "lbfgs", "newton"):
            fits[f"statsmodels OrderedModel, {method}"] = partial(fit_statsmodels, method)
    if find_spec("mord"):
        fits["mord LogisticAT (a surrogate loss)"] = fit_mord
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the gaps in the table say who converged
        results = {name: warm_seconds(partial(fit, X, y)) for name, fit in fits.items()}
    losses = {name: ordinal_loss(X, y, *model) for name, (_, model) in results.items()}
    ours = results["TorchOrdinalClassifier"][0]
    for name, (time, _) in results.items():
        gap = losses[name] / min(losses.values()) - 1
        yield name, duration(time), f"{gap:.0e}", speed_up(ours, time)


def main():
    parser = command_line(__doc__, [*OPTIMIZERS, "ordinal"])
    parser.add_argument(
        "--csv", type=Path, help="ordinal data, levels last; by default, white wine from OpenML"
    )
    args = parser.parse_args()
    names = args.rows or [*OPTIMIZERS, "ordinal"]
    print_setting()
    print_table(
        ["Solver", "Size", "Batch", "Our epoch", "skorch's epoch", "Speed-up"],
        (row for name in names if name in OPTIMIZERS for row in epoch_rows(name)),
    )
    if "ordinal" in names:
        load = partial(problems.from_csv, args.csv) if args.csv else problems.white_wine
        print_table(["Ordinal fit", "Time", "Gap", "Our speed-up"], ordinal_rows(load))


if __name__ == "__main__":
    main()
