"""The layout of the coefficients and intercepts in the solvers' flat parameter vector."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Coefficients of shape (n_features, n_outputs), in row-major order, then the intercepts.

    A binary model has one output and a multinomial model one per class, each with an intercept
    or none. An ordinal model has one output, which all its intercepts share. Any leading axis of
    the parameters indexes problems.
    """

    feature_count: int
    output_count: int
    intercept_count: int

    @property
    def coef_count(self) -> int:
        return self.feature_count * self.output_count

    @property
    def size(self) -> int:
        return self.coef_count + self.intercept_count

    @property
    def has_shared_output(self) -> bool:
        return self.intercept_count > self.output_count

    def split(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the coefficients and the intercepts."""
        coef, intercept = params.split_with_sizes((self.coef_count, self.intercept_count), -1)
        return coef.view(*params.shape[:-1], self.feature_count, self.output_count), intercept

    def join(self, coef: Tensor, intercept: Tensor) -> Tensor:
        flat_coef = coef.flatten(-2)
        return torch.cat((flat_coef, intercept), -1) if self.intercept_count else flat_coef

    def sum_per_output(self, per_logit: Tensor) -> Tensor:
        """Sum the logits that share an output, along the last axis."""
        return per_logit.sum(-1, keepdim=True) if self.has_shared_output else per_logit

    def sum_per_feature(self, per_parameter: Tensor) -> Tensor:
        """Sum each feature's entries. With one output, this is a view."""
        coef = per_parameter[: self.coef_count]
        return coef if self.output_count == 1 else coef.view(-1, self.output_count).sum(1)

    def expand_to_parameters(self, per_column: Tensor) -> Tensor:
        """Broadcast one value per feature, and a last one for the intercepts, over the outputs."""
        coef = per_column[:-1, None].expand(-1, self.output_count)
        return self.join(coef, per_column[-1].expand(self.intercept_count))

    def reduce_to_columns(self, per_parameter: Tensor) -> Tensor:
        """Undo `expand_to_parameters`. Without intercepts, the last value is undefined."""
        return torch.cat((per_parameter[: self.coef_count : self.output_count], per_parameter[-1:]))

    def center_class_coefficients(self, params: Tensor) -> Tensor:
        """Subtract the mean over the classes, to which softmax is invariant."""
        if self.output_count == 1:
            return params
        coefficient_matrix = params.reshape(-1, self.output_count)
        return (coefficient_matrix - coefficient_matrix.mean(1, keepdim=True)).reshape(params.shape)

    def find_features(self, mask: Tensor) -> Tensor:
        """The indices of the features with any coefficient set in `mask`."""
        return self.split(mask)[0].any(1).nonzero()[:, 0]

    def get_parameter_indices(self, features: Tensor) -> Tensor:
        """The indices of the given features' coefficients, then those of the intercepts."""
        outputs = torch.arange(self.output_count, device=features.device)
        intercepts = torch.arange(self.coef_count, self.size, device=features.device)
        return self.join(features[:, None] * self.output_count + outputs, intercepts)
