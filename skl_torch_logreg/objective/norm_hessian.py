"""The Hessian of a group lasso term, where its groups are not zero."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass
class NormHessian:
    """Each group's block is `curvature * (I - outer(direction, direction))`.

    The tensors have an entry for each parameter. Outside the nonzero groups, `curvatures` is zero.
    """

    groups: Tensor
    group_count: int
    curvatures: Tensor  # the lasso weight over the group's norm
    directions: Tensor  # the parameters over their group's norm

    def _sum_groups(self, values: Tensor) -> Tensor:
        """For each parameter, the sum over its group. `values` may have trailing axes."""
        sums = values.new_zeros(self.group_count, *values.shape[1:])
        return sums.index_add_(0, self.groups, values)[self.groups]

    def pad(self, count: int) -> "NormHessian":
        """Append `count` parameters that have no curvature."""
        parts = self.groups, self.curvatures, self.directions
        groups, curvatures, directions = (pad(values, (0, count)) for values in parts)
        return NormHessian(groups, self.group_count, curvatures, directions)

    def compute_diagonal(self) -> Tensor:
        return self.curvatures * (1 - self.directions.square())

    def multiply(self, vectors: Tensor) -> Tensor:
        """`vectors` is one vector, or a matrix with one in each column."""
        shape = (-1,) + (1,) * (vectors.ndim - 1)
        curvatures, directions = (
            values.to(vectors.dtype).view(shape) for values in (self.curvatures, self.directions)
        )
        return curvatures * (vectors - directions * self._sum_groups(directions * vectors))

    def multiply_root(self, vectors: Tensor) -> Tensor:
        """The same for the symmetric square root. A projection is its own root."""
        return replace(self, curvatures=self.curvatures.sqrt()).multiply(vectors)

    def solve_shifted(self, inverse_diagonal: Tensor, vector: Tensor) -> Tensor:
        """Solve this matrix plus a diagonal one, by the Sherman-Morrison formula."""
        fractions = (1 + self.curvatures * inverse_diagonal).reciprocal_()
        inverse = inverse_diagonal * fractions
        numerators = self._sum_groups(self.directions * inverse * vector)
        radial_steps = numerators / self._sum_groups(self.directions.square() * fractions)
        return inverse * (vector + (self.curvatures * radial_steps * self.directions).nan_to_num_())

    def compute_root(self, indices: Tensor) -> Tensor:
        """A symmetric R whose square is this matrix on `indices`, which hold all the nonzeros."""
        groups, directions = self.groups[indices], self.directions[indices]
        root = torch.outer(directions, -directions).mul_(groups[:, None] == groups)
        root.diagonal().add_(1.0)
        return root.mul_(self.curvatures[indices].sqrt())

    def compute_matrix(self, indices: Tensor) -> Tensor:
        """The rows and columns at `indices`."""
        return self.compute_root(indices).mul_(self.curvatures[indices].sqrt())
