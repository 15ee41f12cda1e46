"""The covariance of each row's logits and its leverage, from a root of the inverse Hessian."""

import torch
from torch import Tensor

from ..objective.curvature import Curvature
from ..objective.layout import Layout
from ..operators.design import Design


def compute_logit_covariances(design: Design, layout: Layout, root: Tensor) -> Tensor:
    """Z root root' Z' for each row's Jacobian Z: shape (row_count, logit_count, logit_count)."""
    coef_root = root[: layout.coef_count].reshape(layout.feature_count, -1)
    whitened = design.multiply(coef_root).unflatten(1, (layout.output_count, root.shape[1]))
    if layout.has_shared_output:
        whitened = whitened + root[layout.coef_count :]
    elif layout.intercept_count:
        whitened += root[layout.coef_count :]
    if whitened.shape[1] == 1:  # a batched product is much slower
        squared_norms: Tensor = torch.linalg.vector_norm(whitened, dim=2, keepdim=True).square_()
        return squared_norms
    return whitened @ whitened.mT


def compute_hat_matrices(curvature: Curvature, covariances: Tensor) -> Tensor:
    """Each row's curvature times its covariance. The trace is the row's leverage."""
    return torch.stack([curvature.multiply(column.clone()) for column in covariances.unbind(2)], 2)
