"""The function that the solvers minimise: the summed loss plus the penalty."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..objective.group_penalty import GroupPenalty
from ..objective.layout import Layout
from ..objective.penalty import Penalty
from ..operators.data import Data
from ..operators.shard import Block, Point
from ..operators.tensors import read_scalars
from .basis import Basis
from .costs import Costs


@dataclass
class State:
    """A point, the objective's value there, and the gradient of all but the lasso term."""

    point: Point
    value: Any  # a float, or with a problem axis an array
    gradient: Tensor
    dtype: torch.dtype = torch.float64  # of the logits behind `value` and `gradient`

    @property
    def params(self) -> Tensor:
        return self.point.params


@dataclass
class DesignCache:
    """What one fit has computed about X, which its stages and methods share."""

    mean_squares: Tensor | None = None
    principal_directions: dict[torch.dtype, Any] = field(default_factory=dict)
    has_orthogonal_columns: bool = False
    grown_rank: int = 0  # of the class blocks, once their initial rank has proved too low


@dataclass(eq=False)
class Objective:
    data: Data
    penalty: Penalty
    cache: DesignCache = field(default_factory=DesignCache, kw_only=True, repr=False)
    is_convex: ClassVar[bool] = True

    @property
    def layout(self) -> Layout:
        return self.data.layout

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.data.statistics, self.layout, self.data.dtype == torch.float32)

    @cached_property
    def may_separate(self) -> bool:
        """Whether some coefficient is unpenalised, and so could diverge."""
        return bool(self.penalty.is_unpenalized[: self.layout.coef_count].any())

    def evaluate(self, params: Tensor) -> State:
        point = Point(params)
        loss, gradient = self.data.sum_blocks(Block.evaluate, point)
        (value,) = read_scalars(loss.add_(self.penalty.compute_value(params)))
        return State(point, value, gradient.addcmul_(self.penalty.ridge, params), self.data.dtype)

    def compute_value(self, params: Tensor) -> Any:
        point = Point(params)
        return read_scalars(
            self.data.sum_blocks(Block.compute_loss, point).add_(self.penalty.compute_value(params))
        )[0]

    def multiply_hessian(self, point: Point, vector: Tensor) -> Tensor:
        """Computed in the dtype of `vector`."""
        ridge = self.penalty.ridge if vector.dtype == torch.float64 else self._float32_ridge
        return self.data.sum_blocks(Block.multiply_hessian, point, vector).addcmul_(ridge, vector)

    def compute_hessian(self, point: Point, dtype: torch.dtype) -> Tensor:
        """A float64 matrix from products in `dtype`."""
        hessian = self.compute_loss_hessian(point, dtype, None)
        hessian.diagonal().add_(self.penalty.ridge)
        return hessian

    def compute_loss_hessian(self, point: Point, dtype: torch.dtype, basis: Basis | None) -> Tensor:
        """The Hessian without the ridge, in the coordinates of `basis` if one is given."""
        return self.data.sum_blocks(
            Block.compute_hessian, point, dtype, basis and basis.replacement
        )

    def sample_rows(self, point: Point, sample_size: int) -> "Objective":
        """The objective on about `sample_size` rows, sampled for the Hessian at `point`."""
        return Objective(self.data.sample_by_curvature(point, sample_size), self.penalty)

    def complete_groups(self, is_selected: Tensor) -> Tensor:
        """Extend a mask of the features to those that share a lasso term with a selected one."""
        if not isinstance(self.penalty, GroupPenalty):
            return is_selected
        counts = self.layout.expand_to_parameters(pad(is_selected.double(), (0, 1)))
        return self.layout.sum_per_feature(self.penalty.compute_magnitudes(counts)) > 0

    def restrict_to_features(self, features: Tensor, params: Tensor | None = None) -> "Objective":
        """The objective in `features`, with other coefficients fixed at `params` (default: 0).

        `features` is sorted.
        """
        if len(features) == self.layout.feature_count:
            return self
        indices = self.layout.get_parameter_indices(features)
        fixed_params = None if params is None else params.index_fill(0, indices, 0.0)
        return Objective(
            self.data.with_columns(features, fixed_params), self.penalty.select_parameters(indices)
        )

    def with_dtype(self, dtype: torch.dtype) -> Self:
        return self if dtype == self.data.dtype else replace(self, data=self.data.with_dtype(dtype))

    def apply_curvature_floor(self, state: State, fraction: float) -> Point:
        """`state.point`, with a curvature floor of `fraction` of the mean loss at a zero logit."""
        floor = fraction * float(np.mean(state.value)) / self.data.total_weight
        return replace(state.point, min_curvature=floor)

    def compute_null_params(self) -> Tensor:
        """The optimal intercept-only parameters, clipped to the bounds."""
        params = self.penalty.ridge.new_zeros((*self.data.problem_shape, self.layout.size))
        if self.layout.intercept_count:
            intercepts = self.data.loss_type.compute_null_intercepts(self.data.class_totals)
            params[..., self.layout.coef_count :] = intercepts
        return self.penalty.clip(params)

    @cached_property
    def null_value(self) -> Any:
        """The loss of the model that predicts the class proportions."""
        totals = self.data.class_totals
        return read_scalars(
            -torch.linalg.vecdot(totals, (totals / totals.sum(-1, keepdim=True)).log())
        )[0]

    @cached_property
    def has_free_intercepts(self) -> bool:
        """Whether there are unpenalised intercepts, which can absorb the column means."""
        return bool(self.layout.intercept_count and self.penalty.is_unpenalized[-1])

    @cached_property
    def has_full_ridge(self) -> bool:
        return bool(self.penalty.ridge[: self.layout.coef_count].all())

    @cached_property
    def _float32_ridge(self) -> Tensor:
        return self.penalty.ridge.float()
