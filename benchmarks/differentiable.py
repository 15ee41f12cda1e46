"""CPU time of the forward and backward passes of `fit_differentiable`, and the gradient's error.

The error is that of the gradient of X, relative to a float64 fit with tol=1e-8.
"""

import time

import torch
from harness import command_line

from skl_torch_logreg import fit_differentiable

# (problems, rows, features, classes, dtype)
CASES = [
    (32, 5, 640, 5, torch.float32),
    (32, 25, 640, 5, torch.float32),
    (32, 25, 64, 5, torch.float32),
    (8, 100, 640, 20, torch.float32),
    (32, 200, 20, 2, torch.float64),
    (8, 500, 200, 2, torch.float32),
    (4, 300, 60, 5, torch.float32),
    (1, 100, 5, 2, torch.float64),
    (1, 100_000, 100, 2, torch.float64),
    (1, 20_000, 200, 10, torch.float32),
]


def simulate(problem_count, row_count, feature_count, class_count):
    """Overlapping classes, with eight latent factors that correlate the columns."""
    torch.manual_seed(0)
    y = torch.arange(row_count) % class_count
    means = torch.randn(problem_count, class_count, feature_count) * 1.5 / feature_count**0.5
    factors = torch.randn(problem_count, row_count, 8) @ torch.randn(8, feature_count) / 3
    X = means[:, y] + factors + torch.randn_like(factors)
    return X.squeeze(0), y


def time_passes(X, y, tol=1e-4):
    X, alpha = X.detach().requires_grad_(), torch.tensor(1.0, requires_grad=True)
    weights = torch.ones(len(y), requires_grad=True)
    start = time.process_time()
    coef, intercept = fit_differentiable(X, y, alpha, weights, tol)
    forward_time = time.process_time() - start
    torch.manual_seed(1)
    loss = (coef * torch.randn(coef.shape)).sum() + (intercept * torch.randn(intercept.shape)).sum()
    start = time.process_time()
    loss.backward()
    return forward_time, time.process_time() - start, X.grad


def main():
    command_line(__doc__, ()).parse_args()
    print("problems rows features classes dtype: forward ms, backward ms, ratio, error")
    for *shape, dtype in CASES:
        X, y = simulate(*shape)
        X = X.to(dtype)
        forward_times, backward_times = zip(*(time_passes(X, y)[:2] for _ in range(9)), strict=True)
        expected = time_passes(X.double(), y, 1e-8)[2]
        error = (time_passes(X, y)[2] - expected).norm() / expected.norm()
        forward, backward = 1e3 * min(forward_times), 1e3 * min(backward_times)
        print(*shape, f"{dtype}: {forward:.1f} {backward:.1f} {backward / forward:.2f} {error:.0e}")


if __name__ == "__main__":
    main()
