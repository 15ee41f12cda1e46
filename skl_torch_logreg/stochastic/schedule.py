"""The learning rates that dense and sparse descent share."""

from typing import Any


def compute_adam_lr(total_variance: float) -> float:
    """`total_variance` is that of the standardised features, without the intercept."""
    return float(0.4 / (total_variance + 1) ** 0.5)


def compute_stream_decay(step_count: Any) -> Any:
    """The multiplier of a stream's learning rate, for a step count or an array of them."""
    return 0.55 * (1 + step_count / 100) ** -0.5


def require_finite_objective(is_finite: bool, lr: float) -> None:
    if not is_finite:
        raise ValueError(f"Training diverged at lr={lr:g}. Use a smaller lr, or 'auto'.")
