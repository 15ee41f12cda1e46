"""Fits of float32 data that is already on the GPU, against scikit-learn's lbfgs on the same GPU.

scikit-learn runs through its array API, at the loosest tolerance that brings the objective within
1e-5 of its minimum. An iteration's floor is two products with X: the longer of reading X twice at
the GPU's measured bandwidth, and of their arithmetic at its measured float32 matrix rate.

The second table times `fit_many` and a cross-validated search on the GPU, against the same call on
the CPU and against a loop of scikit-learn's lbfgs on the GPU. That loop uses its default
tolerance, which stops short of our accuracy.

The third table fits data on the host with each device, and shows which one "auto" selects.

Without a GPU, `--device cpu --scale 0.01` runs the same code on smaller problems.
"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it on import

from functools import partial

import numpy as np
import sklearn
import torch
from accuracy import Optimum, fastest
from harness import (
    command_line,
    duration,
    print_setting,
    print_table,
    size_of,
    speed_up,
    warm_seconds,
)
from problems import hidden_layer, text_like
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import one_hot

from skl_torch_logreg import (
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    fit_many,
)

SHAPES = {  # rows, features, classes
    "tall": (20_000_000, 200, 2),
    "many_classes": (1_000_000, 512, 100),
    "linear_probe": (1_280_000, 2048, 1000),
}
_BLOCK_ROWS = 100_000
_LOOPED = 10  # fits of a loop that are timed, and then scaled up


def simulate(n_rows, n_features, n_classes, device):
    """Features with a decaying spectrum, as embeddings have, and labels from a logistic model."""
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device)
    spectrum = torch.arange(1, n_features + 1, device=device).rsqrt()
    rotation = torch.linalg.qr(normal(n_features, n_features)).Q
    mixing = rotation * spectrum[:, None] / spectrum.square().mean().sqrt()
    coef = normal(n_features, n_classes)
    coef *= 3 / (mixing @ coef).norm(dim=0)
    X, labels = torch.empty(n_rows, n_features, device=device), []
    for block in X.split(_BLOCK_ROWS):
        block.copy_(normal(block.shape) @ mixing)
        labels.append((block @ coef).softmax(1).multinomial(1, generator=generator)[:, 0])
    return X, torch.cat(labels)


def measure_rates(device, scale):
    """Bytes read, and float32 operations made, in a second."""
    vector = torch.ones(int(2**30 * scale), device=device)
    side = int(8192 * scale ** (1 / 3))
    square = torch.randn(side, side, device=device)
    bandwidth = vector.nbytes / warm_seconds(vector.sum)[0]
    return bandwidth, 2 * side**3 / warm_seconds(partial(square.mm, square))[0]


def fit_scikit_learn(X, y, tol=1e-4, sample_weight=None, C=1.0):
    with sklearn.config_context(array_api_dispatch=True):
        return LogisticRegression(alpha=1 / C, tol=tol, max_iter=10_000).fit(X, y, sample_weight)


def race(name, args, bandwidth, matrix_rate):
    n_rows, n_features, n_classes = SHAPES[name]
    # Scaling the columns and classes less than the rows keeps a small run recognisable.
    n_features, n_classes = (max(2, int(n * args.scale**0.5)) for n in (n_features, n_classes))
    X, y = simulate(int(n_rows * args.scale), n_features, n_classes, args.device)
    model = TorchLogisticClassifier(device=args.device)
    ours, _ = warm_seconds(partial(model.fit, X, y))
    optimum = Optimum(X, y)
    baseline = fastest(
        {"lbfgs": partial(fit_scikit_learn, X, y)}, optimum.is_reached_by, args.limit
    )
    floor = 2 * max(X.nbytes / bandwidth, 2 * X.numel() * len(model.coef_) / matrix_rate)
    n_iter = model.n_iter_[0]
    cells = [name, size_of(X, y), duration(ours), optimum.describe_gap(model), n_iter]
    return *cells, duration(ours / n_iter), duration(floor), baseline, baseline.against(ours)


# Each job returns X, our call for X on any device, the number of its fits, and a few of those fits
# as calls of scikit-learn.


def bootstraps(scale, device):
    X, y = simulate(20_000, 100, 2, device)
    count, uniform = max(int(2000 * scale), _LOOPED), np.full(len(y), 1 / len(y))
    counts = np.random.default_rng(0).multinomial(len(y), uniform, count)
    loop = [
        partial(fit_scikit_learn, X, y, sample_weight=torch.from_numpy(weights).to(device, X.dtype))
        for weights in counts[:_LOOPED]
    ]
    return (
        X,
        lambda X: fit_many(TorchLogisticClassifier(device=X.device), X, y, counts),
        count,
        loop,
    )


def episodes(scale, device, n_classes=5, n_shots=5):
    X, y = simulate(5000, 512, n_classes, device)
    count, rng, labels = max(int(20_000 * scale), _LOOPED), np.random.default_rng(0), y.cpu()
    classes = (np.flatnonzero(labels == k) for k in range(n_classes))
    rows = torch.from_numpy(np.hstack([rng.choice(own, (count, n_shots)) for own in classes]))
    X, y = X[rows], y[rows]
    loop = [partial(fit_scikit_learn, X[k], y[k]) for k in range(_LOOPED)]
    return X, lambda X: fit_many(TorchLogisticClassifier(device=X.device), X, y), count, loop


def multilabel(scale, device, n_labels=100):
    X, y = simulate(int(500_000 * scale), 512, n_labels, device)
    Y, make = one_hot(y, n_labels), partial(TorchLogisticClassifier, target_type="multilabel")
    loop = [partial(fit_scikit_learn, X, Y[:, k]) for k in range(_LOOPED)]
    return X, lambda X: make(device=X.device).fit(X, Y), n_labels, loop


def cross_validation(scale, device):
    """Five folds and all the rows, at ten values of C."""
    X, y = simulate(int(200_000 * scale), 200, 2, device)
    n_train = len(y) * 4 // 5
    loop = [
        partial(fit_scikit_learn, X[:n_train], y[:n_train], C=C) for C in np.logspace(-4, 4, 10)
    ]
    return X, lambda X: TorchLogisticClassifierCV(device=X.device).fit(X, y), 60, loop


JOBS = {job.__name__: job for job in (bootstraps, episodes, multilabel, cross_validation)}


def race_many(name, args):
    X, fit, n_fits, loop = JOBS[name](args.scale, args.device)
    ours, on_cpu = (warm_seconds(partial(fit, placed))[0] for placed in (X, X.cpu()))
    baseline = warm_seconds(lambda: [call() for call in loop])[0] * n_fits / len(loop)
    size = " x ".join(f"{length:,}" for length in X.shape)
    times = map(duration, (ours, on_cpu, baseline))
    return name, size, f"{n_fits:,}", *times, speed_up(ours, baseline)


def simulate_on_host(row_count, feature_count, class_count, scale):
    X, y = simulate(int(row_count * scale), feature_count, class_count, "cpu")
    return X.numpy(), y.numpy()


HOST_FITS = {  # an estimator, and its data at a scale
    "host_binary": (TorchLogisticClassifier(), partial(simulate_on_host, 2_000_000, 200, 2)),
    "host_classes": (TorchLogisticClassifier(), partial(simulate_on_host, 200_000, 512, 100)),
    "host_lasso": (
        TorchLogisticClassifier(alpha=100, l1_ratio=1),
        partial(simulate_on_host, 500_000, 500, 2),
    ),
    "host_sparse": (
        TorchLogisticClassifier(),
        lambda scale: text_like(int(200_000 * scale), 100_000, 20),
    ),
    "host_ordinal": (TorchOrdinalClassifier(), partial(simulate_on_host, 1_000_000, 100, 5)),
    "host_weak_ridge": (
        TorchLogisticClassifier(alpha=1e-4),
        lambda scale: hidden_layer(int(20_000 * scale), 768, 100),
    ),
}


def time_devices(name, args):
    estimator, load = HOST_FITS[name]
    X, y = load(args.scale)
    models = [clone(estimator).set_params(device=device) for device in ("cpu", args.device, "auto")]
    times = [duration(warm_seconds(partial(model.fit, X, y))[0]) for model in models]
    return name, size_of(X, y), *times, models[-1].device_


def main():
    parser = command_line(__doc__, SHAPES | JOBS | HOST_FITS)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="the fraction of the rows to use")
    parser.add_argument(
        "--limit", type=float, default=60, help="seconds until the baseline gives up"
    )
    args = parser.parse_args()
    name = "CPU"
    if args.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU. Use --device cpu --scale 0.01 to try the script.")
        torch.cuda.set_device(args.device.index or 0)  # the one that the timer waits for
        name = torch.cuda.get_device_name()
    print_setting()
    bandwidth, matrix_rate = measure_rates(args.device, args.scale)
    print(f"{name}: {bandwidth / 1e9:,.0f} GB/s, {matrix_rate / 1e12:,.2f} TFLOP/s in float32")
    header = ["Workload", "Size", "Ours", "Gap", "Iterations", "Time each", "Floor"]
    print_table(
        [*header, "scikit-learn", "Speed-up"],
        (race(row, args, bandwidth, matrix_rate) for row in args.rows or SHAPES if row in SHAPES),
    )
    print_table(
        ["Job", "X", "Fits", "Ours", "Ours on the CPU", "scikit-learn", "Speed-up"],
        (race_many(row, args) for row in args.rows or JOBS if row in JOBS),
    )
    print_table(
        ["Fit", "Size", "CPU", "GPU", "auto", "Device of auto"],
        (time_devices(row, args) for row in args.rows or HOST_FITS if row in HOST_FITS),
    )


if __name__ == "__main__":
    main()
