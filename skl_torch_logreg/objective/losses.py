"""Negative log-likelihoods as functions of logits and labels, independent of X."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from . import tensor_math as xp
from .curvature import BinaryCurvature, Curvature, MultinomialCurvature, OrdinalCurvature
from .formulas import (
    MIN_EXPONENT,
    compute_binary_curvature,
    compute_binary_loss,
    compute_softmax_loss,
    scale_curvature_floor,
)
from .tensor_math import compute_cumulative_sums

# These keep subnormal numbers, which are slow, out of the products of two probabilities.
_MIN_EXPONENT = {torch.float32: -40.0, torch.float64: MIN_EXPONENT}
SATURATING_LOGIT = 1e3  # a logit offset that saturates a probability at 0 or 1


@dataclass
class Loss(ABC):
    """The weighted loss of a set of rows, as a function of logits of shape (n, n_logits).

    A binary or multinomial loss may have a leading problem axis on every shape.
    """

    labels: Tensor  # (n,), from 0 to n_classes - 1
    weights: Tensor | None  # (n,) sample weights; None means all ones
    class_count: int
    dtype: torch.dtype = torch.float64
    offsets: Tensor | None = None  # (n, n_logits), added to the logits by `Block`
    # If the targets are proportions, a row's label is their argmax and this is proportions minus
    # one_hot(label), shape (n, n_logits). The loss is linear in it.
    off_label_mass: Tensor | None = None

    @abstractmethod
    def compute_value_and_residual(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss in float64, and its derivative with respect to the logits."""

    @abstractmethod
    def compute_curvature(self, logits: Tensor, min_curvature: float = 0.0) -> Curvature:
        """`min_curvature` is the floor of `scale_curvature_floor`, per unit of weight."""

    @abstractmethod
    def compute_margins(self, logits: Tensor) -> Tensor:
        """Per row, the true class's margin over each alternative; zero where there is none."""

    @staticmethod
    @abstractmethod
    def compute_null_intercepts(class_totals: Tensor) -> Tensor:
        """The maximum-likelihood intercepts of the intercept-only model."""

    def select_rows(self, index: slice | Tensor) -> Self:
        names = "labels", "weights", "offsets", "off_label_mass"
        arrays = {name: getattr(self, name) for name in names}
        return replace(
            self, **{name: array[index] for name, array in arrays.items() if array is not None}
        )

    def with_offsets(self, offsets: Tensor) -> Self:
        return replace(self, offsets=offsets if self.offsets is None else offsets + self.offsets)

    def split(self, minibatch_size: int) -> list[Self]:
        """Consecutive minibatches. Cached properties are computed once and then split."""
        cached_names = (
            name
            for name in dir(type(self))
            if isinstance(getattr(type(self), name), cached_property)
        )
        attributes = {name: getattr(self, name) for name in cached_names} | vars(self)
        split_arrays = {
            name: value.split(minibatch_size)
            for name, value in attributes.items()
            if getattr(value, "ndim", 0)
        }
        minibatches = [object.__new__(type(self)) for _ in split_arrays["labels"]]
        for index, minibatch in enumerate(minibatches):
            minibatch.__dict__ = attributes | {
                name: chunks[index] for name, chunks in split_arrays.items()
            }
        return minibatches

    def with_weights(self, multipliers: Tensor) -> Self:
        return replace(
            self, weights=multipliers if self.weights is None else multipliers * self.weights
        )

    @cached_property
    def _weight_column(self) -> Tensor | None:
        return None if self.weights is None else self.weights.to(self.dtype)[..., None]

    def get_row_weights(self) -> Tensor:
        """The sample weights as a float64 column, even if they are all one."""
        return self.apply_sample_weight(torch.ones_like(self.labels[:, None], dtype=torch.float64))

    def apply_sample_weight(self, per_row: Tensor) -> Tensor:
        return per_row if self._weight_column is None else per_row * self._weight_column

    @cached_property
    def _weighted_off_label_mass(self) -> Any:
        if self.off_label_mass is None:
            return None
        return self.apply_sample_weight(self.off_label_mass.to(self.dtype))

    def _add_off_label_term(
        self, value: Tensor, residual: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.off_label_mass is None:
            return value, residual
        residual -= self._weighted_off_label_mass
        return value - _sum_rows(self._weighted_off_label_mass * logits), residual

    def is_two_sided(self) -> Tensor | None:
        """A mask of the logits with off-label mass, whose loss is unbounded in both directions."""
        return None if self.off_label_mass is None else self.off_label_mass != 0

    def _adjust_two_sided_margins(self, margins: Tensor) -> Tensor:
        is_two_sided = self.is_two_sided()
        return margins if is_two_sided is None else margins.where(~is_two_sided, -margins.abs())

    def compute_residual_bounds(self, logits: Tensor) -> Tensor:
        """For each row, a bound on its curvature and on the terms of its residuals."""
        bounds = self.compute_value_and_residual(logits)[1].abs_()
        if self.off_label_mass is not None:
            bounds.add_(self._weighted_off_label_mass.abs(), alpha=2)
        return bounds.sum(1, keepdim=True)

    def _compute_weighted_sum(self, per_row: Tensor) -> Tensor:
        return _sum_rows(self.apply_sample_weight(per_row))


class BinaryLoss(Loss):
    """One logit, the log-odds of class 1."""

    @cached_property
    def signs(self) -> Tensor:
        """The sign that converts a logit to the log-odds of the wrong class."""
        return 1.0 - 2.0 * self.labels.to(self.dtype)[..., None]

    def compute_value_and_residual(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        losses, residual = compute_binary_loss(xp, logits * self.signs)
        residual = self.apply_sample_weight(residual.mul_(self.signs))
        return self._add_off_label_term(self._compute_weighted_sum(losses), residual, logits)

    def compute_curvature(self, logits: Tensor, min_curvature: float = 0.0) -> Curvature:
        return BinaryCurvature(
            self.apply_sample_weight(_compute_floored_curvature(logits, min_curvature))
        )

    def compute_margins(self, logits: Tensor) -> Tensor:
        return self._adjust_two_sided_margins(-logits * self.signs)

    @staticmethod
    def compute_null_intercepts(class_totals: Tensor) -> Tensor:
        log_totals = class_totals.log()
        return log_totals[..., 1:] - log_totals[..., :1]


class MultinomialLoss(Loss):
    """Softmax cross-entropy, with one logit per class."""

    @cached_property
    def _label_column(self) -> Tensor:
        return self.labels.long()[..., None]

    def _compute_clamped_exp(self, shifted_logits: Tensor) -> Tensor:
        return shifted_logits.clamp_min_(_MIN_EXPONENT[self.dtype]).exp_()

    def compute_value_and_residual(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        shifted_logits = logits - logits.amax(-1, keepdim=True)
        label_logits = shifted_logits.gather(-1, self._label_column)
        odds = self._compute_clamped_exp(shifted_logits).scatter_(-1, self._label_column, 0.0)
        other_odds = odds.sum(-1, keepdim=True)
        losses, denominators = compute_softmax_loss(xp, label_logits, other_odds)
        if self._weight_column is not None:
            denominators /= self._weight_column
        residual = odds.scatter_(-1, self._label_column, -other_odds).div_(denominators)
        return self._add_off_label_term(self._compute_weighted_sum(losses), residual, logits)

    def compute_curvature(self, logits: Tensor, min_curvature: float = 0.0) -> Curvature:
        shifted_logits = logits - logits.amax(-1, keepdim=True)
        floors = scale_curvature_floor(min_curvature, shifted_logits) if min_curvature else None
        probabilities = self._compute_clamped_exp(shifted_logits)
        if floors is not None:
            probabilities += floors
        probabilities /= probabilities.sum(-1, keepdim=True)
        return MultinomialCurvature(
            probabilities, self.apply_sample_weight(probabilities), self._label_column
        )

    def compute_margins(self, logits: Tensor) -> Tensor:
        return self._adjust_two_sided_margins(logits.gather(-1, self._label_column) - logits)

    @staticmethod
    def compute_null_intercepts(class_totals: Tensor) -> Tensor:
        log_totals = class_totals.log()
        return log_totals - log_totals.mean(-1, keepdim=True)


class OrdinalLoss(Loss):
    """Proportional odds: logit k is the log-odds of y > k, so the logits must decrease with k.

    With a and b the logits below and above a row's level, its probability factorises:
    sigmoid(a) - sigmoid(b) = sigmoid(a) * sigmoid(-b) * (1 - exp(b - a)).
    That is two binary losses and a term in the level's width a - b, all free of cancellation.
    """

    @cached_property
    def _endpoint_indices(self) -> Tensor:
        """The indices of a and b. At the outer levels, one is a dummy that `signs` zeroes."""
        return torch.stack((self.labels - 1, self.labels), 1).long().clamp_(0, self.class_count - 2)

    @cached_property
    def signs(self) -> Tensor:
        has_endpoint = torch.stack((self.labels > 0, self.labels < self.class_count - 1), 1)
        return has_endpoint * torch.tensor((-1, 1), dtype=self.dtype, device=has_endpoint.device)

    @cached_property
    def _endpoint_log_mask(self) -> Tensor:
        """-inf at a missing endpoint, which gives zero loss and infinite width; otherwise 0."""
        return self.signs.abs().log()

    def _compute_error_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """-a and b, shape (n, 2), and their sum, which is minus the width."""
        error_logits = torch.addcmul(
            self._endpoint_log_mask, logits.gather(1, self._endpoint_indices), self.signs
        )
        return error_logits, error_logits[:, :1] + error_logits[:, 1:]

    def _scatter_to_thresholds(self, endpoint_values: Tensor) -> Tensor:
        per_threshold = endpoint_values.new_zeros(len(endpoint_values), self.class_count - 1)
        return per_threshold.scatter_add_(1, self._endpoint_indices, endpoint_values)

    def compute_value_and_residual(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        error_logits, negative_width = self._compute_error_logits(logits)
        # Crossed thresholds give NaN, which makes the line search backtrack.
        width_factors = negative_width.expm1().neg_()
        value = -self._compute_weighted_sum(logsigmoid(-error_logits)) - self._compute_weighted_sum(
            width_factors.log()
        )
        derivatives = (
            error_logits.sigmoid_().add_(negative_width.exp_().div_(width_factors)).mul_(self.signs)
        )
        return value, self._scatter_to_thresholds(self.apply_sample_weight(derivatives))

    def compute_curvature(self, logits: Tensor, min_curvature: float = 0.0) -> Curvature:
        error_logits, negative_width = self._compute_error_logits(logits)
        width_factors = negative_width.expm1().neg_()
        coupling = self.apply_sample_weight(negative_width.exp() / width_factors.square())
        diagonal = self._scatter_to_thresholds(
            self.apply_sample_weight(_compute_floored_curvature(error_logits, min_curvature))
        )
        return OrdinalCurvature(
            diagonal, coupling, self._scatter_to_thresholds(self.signs), width_factors
        )

    def compute_margins(self, logits: Tensor) -> Tensor:
        return -logits.gather(1, self._endpoint_indices) * self.signs

    @staticmethod
    def compute_null_intercepts(class_totals: Tensor) -> Tensor:
        upper_tail_totals = compute_cumulative_sums(class_totals.flip(0)).flip(0)[1:]
        return (upper_tail_totals / compute_cumulative_sums(class_totals)[:-1]).log()


def _compute_floored_curvature(logits: Tensor, min_curvature: float) -> Tensor:
    curvature = compute_binary_curvature(xp, logits)
    return curvature + scale_curvature_floor(min_curvature, logits) if min_curvature else curvature


def _sum_rows(per_logit: Tensor) -> Tensor:
    return per_logit.sum((-2, -1), dtype=torch.float64)
