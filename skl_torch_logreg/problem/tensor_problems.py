"""Input validation for `fit_differentiable`. Its conversions preserve the autograd graph."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..lazy_imports import to_host
from .features import has_finite_sum
from .problem_set import ProblemSet
from .stacks import read_problem_count
from .targets import check_classes, factorize


@dataclass
class TensorProblems:
    """Ridge problems with the same shape and classes. An axis of length one is shared by all."""

    X: Tensor  # (row_count, feature_count), or with a leading problem axis; float32 or float64
    labels: NDArray[Any]  # (count or 1, row_count), from 0 to class_count - 1
    alpha: Tensor  # (count,), float64
    weights: Tensor | None  # (count, row_count), float64
    class_count: int
    has_problem_axis: bool

    @classmethod
    def read(cls, X: Any, y: Any, alpha: Any, sample_weight: Any) -> Self:
        X = _read_features(X)
        row_count, y = X.shape[-2], np.asarray(to_host(y))
        alpha = _read_float64(alpha, "alpha", X.device)
        counts = {"X": len(X)} if X.ndim == 3 else {}
        counts |= _read_problem_axis("y", y.shape, (row_count,))
        counts |= _read_problem_axis("alpha", tuple(alpha.shape), ())
        if not (alpha.isfinite() & (alpha > 0)).all():
            raise ValueError(f"alpha must be positive and finite. Got {to_host(alpha)}.")
        weights = None
        if sample_weight is not None:
            weights = _read_float64(sample_weight, "sample_weight", X.device)
            counts |= _read_problem_axis("sample_weight", tuple(weights.shape), (row_count,))
            if not (weights.isfinite() & (weights >= 0)).all():
                raise ValueError("sample_weight must be finite and not negative.")
        count = read_problem_count(counts)
        if counts.keys() == {"alpha"} and count > 1:
            raise ValueError(
                f"alpha has shape ({count},), but X, y and sample_weight describe one problem, "
                "which takes one alpha. To fit a model for each alpha, give y a problem axis: "
                f"y.expand({count}, -1). For a penalty for each feature, fit X / alpha.sqrt() "
                "with alpha=1, and divide coef by alpha.sqrt()."
            )
        classes, labels = factorize(y.ravel(), y.size)
        try:
            check_classes(classes, y.size, is_ordinal=False)
        except ValueError:
            raise ValueError("y must hold class labels, not continuous values or IDs.") from None
        problems = cls(
            X,
            labels.reshape(-1, row_count),
            alpha.expand(count),
            None if weights is None else weights.expand(count, row_count),
            len(classes),
            bool(counts),
        )
        problems._validate_class_totals(classes)
        return problems

    def to_batch(self) -> tuple[ProblemSet, float]:
        """An equivalent batch with one alpha: scaling a problem's weights divides its alpha."""
        alphas, weights = to_host(self.alpha), to_host(self.weights)
        common_alpha = float(np.median(alphas))
        if (alphas != common_alpha).any():
            weights = np.ones(self.labels.shape[1]) if weights is None else weights
            weights = weights * (common_alpha / alphas[:, None])
        weights = None if weights is None else np.ascontiguousarray(weights)
        batch = ProblemSet(len(alphas), self.X.detach(), self.labels, weights, self.class_count)
        return batch, common_alpha

    def _validate_class_totals(self, classes: NDArray[Any]) -> None:
        if len(classes) < 2:
            raise ValueError(f"y must have at least 2 classes, but has only {classes.tolist()}.")
        totals = self.to_batch()[0].compute_class_totals()
        if not totals.all():
            problem_index, class_index = np.argwhere(totals == 0)[0]
            location = f" in problem {problem_index}" if self.has_problem_axis else ""
            raise ValueError(
                f"Class {classes.tolist()[class_index]!r} has no row with a positive weight"
                f"{location}, so its intercept has no finite optimum. Each problem needs every "
                "class of y."
            )


def _read_features(X: Any) -> Tensor:
    if not isinstance(X, Tensor):
        raise TypeError(f"X must be a tensor, but is a {type(X).__name__}. Use torch.as_tensor.")
    if X.layout != torch.strided or X.is_complex():
        raise TypeError(f"X must be dense and real, but has {X.layout} and {X.dtype}.")
    if X.ndim not in (2, 3) or not X.numel():
        raise ValueError(
            f"X must be nonempty, with shape (n, d) or (B, n, d), but has {tuple(X.shape)}."
        )
    X = X.cpu() if X.is_mps else X  # MPS has no float64
    if X.dtype not in (torch.float32, torch.float64):
        X = X.float() if X.is_floating_point() else X.double()
    if not has_finite_sum(X.detach()) and not (is_finite := X.isfinite()).all():
        index = tuple((~is_finite).nonzero()[0].tolist())
        raise ValueError(f"X contains NaN or infinity, first at index {index}.")
    return X


def _read_float64(values: Any, name: str, device: torch.device) -> Tensor:
    if not isinstance(values, Tensor):
        if isinstance(values, list | tuple) and any(isinstance(v, Tensor) for v in values):
            raise TypeError(f"{name} is a sequence of tensors. Join them with torch.stack.")
        try:
            values = torch.from_numpy(np.array(values, np.float64))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be numeric. {error}") from None
    converted: Tensor = values.to(device).double()
    return converted


def _read_problem_axis(
    name: str, shape: tuple[int, ...], problem_shape: tuple[int, ...]
) -> dict[str, int]:
    """Return `{name: problem_count}`, or `{}` if `shape` is that of one problem."""
    if shape == problem_shape:
        return {}
    if shape and shape[1:] == problem_shape:
        return {name: shape[0]}
    stacked_shape = f"(B, {problem_shape[0]})" if problem_shape else "(B,)"
    raise ValueError(f"{name} must have shape {problem_shape} or {stacked_shape}, but has {shape}.")
