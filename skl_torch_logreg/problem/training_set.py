"""Data prepared for the solvers, and conversion between solver parameters and a `Model`."""

import math
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..objective.family import Family
from ..objective.layout import Layout
from ..objective.result import SolverResult, Status
from ..objective.tolerance import Tolerance
from ..operators.placement import BYTES_PER_PARAMETER
from ..operators.shard import Block, Shard
from ..solvers.driver import Solver
from ..solvers.firth import FirthObjective
from ..solvers.lasso_ties import select_minimum_norm_optimum
from ..solvers.objective import Objective
from .dataset import Dataset, LocalDataset, ShardFactory
from .devices import CPU
from .memory import require_memory
from .penalties import ParameterBroadcaster, create_penalty, freeze_parameters
from .prior import round_prior, validate_prior_rows
from .spec import ModelSpecification, create_tolerance
from .targets import compute_class_weights, require_positive_weight

ABSENT_CLASS_LOGIT = -1e4  # for a zero-weight class: finite, but its probability is exactly zero
_BYTES_PER_CLASS_PAIR = 100  # for the Hessian of the intercepts


# The weight, of shape (n_outputs, n_features), and the bias, in the user's units and dtype.
Model = tuple[Tensor, Tensor]


class TrainingSet:
    """Normalises the sample weights to mean one; drops zero-weight classes and empty columns."""

    def __init__(
        self,
        dataset: Dataset,
        spec: ModelSpecification,
        device: torch.device,
        mode: Literal["exact", "batches", "chunk"] = "exact",
        keeps_columns: bool = False,
    ) -> None:
        """`mode="chunk"` skips this preprocessing, so that all chunks have the same parameters."""
        self.dataset, self.spec, self._requested_device, self._mode = dataset, spec, device, mode
        self.device = device if isinstance(dataset, LocalDataset) else CPU  # of the parameters
        self.dtype = torch.float32 if dataset.is_float32 else torch.float64
        self.feature_count, self.is_ordinal = dataset.shape[1], spec.ranks is not None
        ranks = np.arange(len(dataset.classes)) if spec.ranks is None else spec.ranks
        totals = self._apply_class_weights()[ranks.argsort()]
        self.is_present = self._find_present_classes(dataset.classes[ranks.argsort()], totals)
        self.family = Family.select(int(self.is_present.sum()), self.is_ordinal)
        if len(self.is_present) > 2 and not self.is_ordinal:  # even with two classes present
            self.family = replace(self.family, name="multinomial")
        layout = self.family.create_layout(self.feature_count, spec.fit_intercept)
        self._require_memory(replace(layout, feature_count=0))
        keeps_columns |= mode == "chunk"
        dataset, kept_columns = (
            (dataset, None) if keeps_columns else dataset.drop_empty_columns(layout.output_count)
        )
        self._kept_columns = kept_columns
        self.columns = (
            None if kept_columns is None else torch.from_numpy(kept_columns).to(self.device)
        )
        layout = replace(layout, feature_count=dataset.shape[1])
        self._require_memory(layout)
        shard_factory = ShardFactory(
            self.family.loss_type,
            layout,
            torch.from_numpy(totals[self.is_present] / self.weight_unit),
            np.maximum(self.is_present.cumsum() - 1, 0)[ranks],
            self.class_weights / self.weight_unit,
            device,
            spec.has_free_intercept and mode != "chunk",
            mode != "exact",
        )
        with torch.inference_mode():
            self.data = dataset.to_data(shard_factory)
        self._prior_coef: Tensor | None = None
        self.prior: Tensor | None = None  # the solver's parameters are the differences from it
        if (prior := round_prior(spec, self.dataset.is_float32)) is not None:
            self._apply_prior(prior)
        self.objective = self._create_objective()

    @torch.inference_mode()
    def _apply_prior(self, prior: NDArray[Any]) -> None:
        """Its logits become offsets. A free intercept absorbs their mean, as in a null model."""
        layout = self.data.layout
        output_count = Family.select(len(self.is_present), self.is_ordinal).output_count
        validate_prior_rows(prior[:, :-1], output_count)
        prior_coef = self._prior_coef = torch.tensor(prior[:, :-1], device=self.device)
        intercepts = torch.tensor(
            np.resize(prior[:, -1], layout.intercept_count), device=self.device
        )
        self.prior = layout.join(self._select_solver_coef(prior_coef), intercepts).clone()
        if self.spec.has_free_intercept:
            total_weight = self.dataset.shape[0] * self.mean_weight / self.weight_unit
            sums = self.data.sum_blocks(Block.sum_logits, self.prior)
            self.prior[layout.coef_count :] = -sums / total_weight
        self.data = self.data.map_shards(Shard.with_offsets, self.prior)

    def with_penalty(self, alpha: float, l1_ratio: float) -> "TrainingSet":
        if (alpha, l1_ratio) == (self.spec.alpha, self.spec.l1_ratio):
            return self
        other = copy(self)
        other.spec = replace(self.spec, alpha=alpha, l1_ratio=l1_ratio if alpha else 0.0)
        other.objective = other._create_objective()
        return other

    def with_frozen_parameters(self, weight: Tensor | None, bias: Tensor | None) -> "TrainingSet":
        """Return the same problem with `weight` and `bias` frozen, unless they are None."""
        if self.spec.firth:
            raise ValueError(
                "firth=True cannot be fitted with a parameter that Freezer has frozen."
            )
        spec = replace(self.spec, frozen_weight=weight, frozen_bias=bias)
        return TrainingSet(
            self.dataset, spec, self._requested_device, self._mode, keeps_columns=True
        )

    def _apply_class_weights(self) -> NDArray[Any]:
        dataset, is_chunk = self.dataset, self._mode == "chunk"
        totals = dataset.compute_class_totals()
        require_positive_weight(totals)
        self.class_weights = compute_class_weights(self.spec.class_weight, dataset.classes, totals)
        totals = totals * self.class_weights
        self.mean_weight = float(totals.sum()) / dataset.shape[0]
        # Firth's prior has a fixed strength, so the sample weights must not be rescaled.
        self.weight_unit = 1.0 if is_chunk or self.spec.firth else self.mean_weight
        if self.spec.prior_intercept is not None:  # it keeps a class without rows in the model
            totals = np.maximum(totals, math.ulp(1.0) * self.mean_weight)
        return totals + self.mean_weight * is_chunk

    def _require_memory(self, layout: Layout) -> None:
        """`layout` excludes the empty columns, which only the returned model stores."""
        byte_count = (
            layout.size * BYTES_PER_PARAMETER + 16 * layout.output_count * self.feature_count
        )
        if self._mode == "exact":
            byte_count += (
                max(layout.output_count, layout.intercept_count) ** 2 * _BYTES_PER_CLASS_PAIR
            )
        subject = (
            f"A model with {len(self.is_present):,} classes and {self.feature_count:,} features"
        )
        require_memory(byte_count, self.device, subject, "Use fewer classes or features.")

    def _find_present_classes(self, classes: NDArray[Any], totals: NDArray[Any]) -> NDArray[Any]:
        is_present: NDArray[Any] = totals > 0
        if is_present.sum() >= 2:
            return is_present
        prefix = "A classifier needs samples of at least 2 classes, but"
        if len(classes) == 1:
            raise ValueError(f"{prefix} the data contains only one class: {classes.tolist()[0]!r}.")
        raise ValueError(f"{prefix} all weights are zero in class {classes[~is_present].tolist()}.")

    def _create_objective(self) -> Objective:
        spec = self.spec
        per_parameter = ParameterBroadcaster(self.data.layout, self._kept_columns, self.device)
        penalty = create_penalty(spec, self.weight_unit, per_parameter, self.prior)
        if spec.firth:
            return FirthObjective(self.data.with_dtype(torch.float64), penalty)
        if spec.frozen_weight is not None or spec.frozen_bias is not None:
            zero_model = self.to_model(torch.zeros_like(penalty.ridge))
            weight = zero_model[0] if spec.frozen_weight is None else spec.frozen_weight
            bias = zero_model[1] if spec.frozen_bias is None else spec.frozen_bias
            penalty = freeze_parameters(
                penalty, spec, self.from_model((weight, bias)), per_parameter
            )
        return Objective(self.data, penalty)

    def create_tolerance(self, spec: ModelSpecification) -> Tolerance:
        return create_tolerance(
            spec, self.data.layout, self.dtype == torch.float32, self.weight_unit
        )

    def _round_params(self, params: Tensor) -> Tensor:
        return self.from_model(self.to_model(params))

    def create_solver(self, start: Tensor | None) -> Solver:
        is_shifted = self.spec.bounds is not None and self.data.layout.output_count > 1
        is_shifted |= self.data.center is not None or self.prior is not None
        is_rounded = self.dtype == torch.float32 or is_shifted
        tolerance = self.create_tolerance(self.spec)
        if start is None and self.spec.prior_intercept is not None:
            start = self.compute_initial_params(None)  # the prior
        return Solver(self.objective, tolerance, start, self._round_params if is_rounded else None)

    def compute_initial_params(self, start: Model | None) -> Tensor:
        """Convert `start` to solver parameters, clipped to the bounds.

        A smooth penalty instead centres them across classes, which can only reduce it.
        """
        penalty, layout = self.objective.penalty, self.data.layout
        if start is not None:
            params = self.from_model(start)
            return (
                layout.center_class_coefficients(params)
                if penalty.is_smooth
                else penalty.clip(params)
            )
        if layout.has_shared_output:  # equal thresholds would give levels zero probability
            return self.objective.compute_null_params()
        return penalty.clip(torch.zeros_like(penalty.ridge))

    def from_model(self, model: Model) -> Tensor:
        """The inverse of `to_model`."""
        layout = self.data.layout
        weight, bias = (part.to(self.device, torch.float64) for part in model)
        if not self.is_present.all():
            bias = bias[self._present_indices[: -1 if self.is_ordinal else None]]
        params = layout.join(self._select_solver_coef(weight), bias).clone()
        params = self.data.centering.to_centered_params(params)
        return params if self.prior is None else params - self.prior

    @cached_property
    def _present_indices(self) -> Tensor:
        return torch.from_numpy(np.flatnonzero(self.is_present)).to(self.device)

    def _select_solver_coef(self, weight: Tensor) -> Tensor:
        """Shape (n_features, n_outputs), without the empty columns and the absent classes."""
        if not (self.is_present.all() or self.is_ordinal):
            weight = weight[self._present_indices]
        return weight.T if self.columns is None else weight.T[self.columns]

    def to_model(self, params: Tensor) -> Model:
        spec, layout = self.spec, self.data.layout
        coef, bias = layout.split(params if self.prior is None else params + self.prior)
        if spec.bounds is not None and (layout.output_count > 1 or self.prior is not None):
            coef = self._shift_into_bounds(coef, *spec.bounds)
        coef = coef.to(self.dtype)  # first, so that the bias is uncentred with the rounded coef
        if self.data.center is not None:
            bias = layout.split(
                self.data.centering.to_original_params(layout.join(coef.double(), bias))
            )[1]
        if not layout.intercept_count:
            bias = params.new_zeros(layout.output_count)
        if layout.output_count > 1 and spec.has_free_intercept:
            # Ignore a mean within rounding error, so that already rounded biases are unchanged.
            shift, rounding_error = bias.mean(), 4 * torch.finfo(self.dtype).eps * bias.abs().max()
            bias = bias - shift * (shift.abs() > rounding_error)
        if not self.is_present.all():
            bias = self._restore_absent_biases(bias)
        return self._restore_weight(coef.T), bias.to(self.dtype)

    def _shift_into_bounds(self, coef: Tensor, *bounds: NDArray[Any]) -> Tensor:
        """Softmax is invariant to adding a constant to all of a feature's coefficients.

        The final clamp also removes the rounding error of adding a prior.
        """
        stacked_bounds = torch.from_numpy(np.stack(bounds)).to(self.device)[..., None]
        lower, upper = stacked_bounds if self.columns is None else stacked_bounds[:, self.columns]
        lower_violation = (lower - coef).amax(1, keepdim=True)
        upper_violation = (coef - upper).amax(1, keepdim=True)
        return (coef + lower_violation.relu() - upper_violation.relu()).clamp_(lower, upper)

    def _restore_weight(self, weight: Tensor) -> Tensor:
        """Without data, an empty column or an absent class is at the minimum of its penalty."""
        has_all_outputs = self.is_ordinal or self.is_present.all()
        if self.columns is None and has_all_outputs:
            return weight
        output_count = len(weight) if has_all_outputs else len(self.is_present)
        full_weight = weight.new_zeros(self.feature_count, output_count).T
        if self._prior_coef is not None:
            full_weight[:] = self._prior_coef
        if self.spec.bounds is not None:
            full_weight.clamp_(*torch.from_numpy(np.stack(self.spec.bounds)).to(full_weight))
        outputs = slice(None) if has_all_outputs else self._present_indices
        if self.columns is not None and not isinstance(outputs, slice):
            outputs = outputs[:, None]
        full_weight[outputs, slice(None) if self.columns is None else self.columns] = weight
        return full_weight

    def _restore_absent_biases(self, bias: Tensor) -> Tensor:
        is_present = torch.from_numpy(self.is_present).to(self.device)
        lowest, highest = bias.min() + ABSENT_CLASS_LOGIT, bias.max() - ABSENT_CLASS_LOGIT
        if self.is_ordinal:  # an absent level has two equal thresholds
            return torch.cat((highest[None], bias, lowest[None]))[is_present.cumsum(0)[:-1]]
        full_bias = lowest.repeat(len(is_present))
        full_bias[is_present] = bias
        return full_bias

    @torch.inference_mode()
    def select_minimum_norm_result(self, result: SolverResult) -> SolverResult:
        """Replace a lasso's optimum by the one of least norm, if it has several."""
        if self.spec.l1_ratio < 1 or result.status is not Status.CONVERGED:
            return result
        params = self.from_model(
            (torch.from_numpy(result.coef), torch.from_numpy(result.intercept))
        )
        selected = select_minimum_norm_optimum(self.objective, params, self._round_params)
        if selected is None:
            return result
        coef, intercept = (part.numpy(force=True) for part in self.to_model(selected[0]))
        gap = result.gap + selected[1]
        return replace(result, coef=np.asfortranarray(coef), intercept=intercept.copy(), gap=gap)

    def to_input_columns(self, features: Tensor | None) -> list[int]:
        if features is None:
            return []
        return (features if self.columns is None else self.columns[features]).tolist()
