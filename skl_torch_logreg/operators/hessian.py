"""The loss's Hessian as an explicit matrix, assembled from weighted Gram matrices."""

import torch
from torch import Tensor

from ..objective.curvature import Curvature, MultinomialCurvature, OrdinalCurvature
from ..objective.layout import Layout
from .design import Design


def assemble_hessian(
    design: Design, curvature: Curvature, layout: Layout, dtype: torch.dtype
) -> Tensor:
    """A float64 matrix in the order of `layout`, from products that are computed in `dtype`."""
    if isinstance(curvature, MultinomialCurvature):
        hessian = _assemble_multinomial_hessian(design, curvature, layout.output_count, dtype)
    else:
        hessian = design.compute_grams(curvature.compute_output_curvature().to(dtype))[0]
    if isinstance(curvature, OrdinalCurvature):
        cross_block = design.multiply_transposed(curvature.diagonal).double()
        coef_rows = torch.cat((hessian[:-1, :-1], cross_block), 1)
        return torch.cat((coef_rows, torch.cat((cross_block.T, curvature.sum_rows().double()), 1)))
    return hessian if layout.intercept_count else hessian[: layout.size, : layout.size]


def _assemble_multinomial_hessian(
    design: Design, curvature: MultinomialCurvature, class_count: int, dtype: torch.dtype
) -> Tensor:
    """One Gram matrix for each pair of classes. A diagonal block is minus the rest of its row."""
    first, second = torch.triu_indices(class_count, class_count, 1, device=design.device)
    grams = design.compute_grams(curvature.compute_edge_weights(first, second).to(dtype)).neg_()
    width = grams.shape[1]
    blocks = grams.new_zeros(class_count, class_count, width, width)
    blocks[first, second] = grams
    blocks[second, first] = grams
    blocks.diagonal().copy_(blocks.sum(1).neg_().permute(1, 2, 0))
    return blocks.permute(2, 0, 3, 1).reshape(width * class_count, width * class_count)
