"""The loss's Hessian as an explicit matrix, assembled from weighted Gram matrices."""

import torch
from torch import Tensor

from ..objective.curvature import Curvature
from ..objective.layout import Layout
from .design import Design


def assemble_hessian(
    design: Design, curvature: Curvature, layout: Layout, dtype: torch.dtype
) -> Tensor:
    """A float64 matrix in the order of `layout`, from products that are computed in `dtype`."""
    return curvature.assemble_hessian(design, dtype)[: layout.size, : layout.size]
