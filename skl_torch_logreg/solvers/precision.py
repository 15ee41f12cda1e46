"""Selection of float32 or float64 products. It affects speed, but not the certificate."""

import math
from dataclasses import dataclass

import torch

from ..objective.tolerance import Tolerance
from .objective import Objective

MIN_FLOAT32_GAP = 1e-8  # relative; smaller gaps are below the rounding error of float32 logits
MIN_FLOAT32_OUTPUTS = 5


class Float64RequiredError(Exception):
    """float32 is insufficient for a step. The driver then switches the whole fit to float64."""


@dataclass(frozen=True)
class Precision:
    logits: torch.dtype = torch.float64  # also the objective's value and gradient
    hessians: torch.dtype = torch.float64  # explicit Hessian matrices
    hessian_products: torch.dtype = torch.float64


FLOAT64 = Precision()


def select_precision(objective: Objective, tolerance: Tolerance) -> Precision:
    data = objective.data
    output_count = objective.layout.output_count * math.prod(data.problem_shape)
    if (objective.costs.has_cheap_hessian and not data.problem_shape) or not objective.is_convex:
        return FLOAT64
    logits_dtype = data.dtype
    # With many classes, faster products outweigh converting float64 rows on every pass.
    is_safe = data.allows_float32 and objective.penalty.is_smooth and objective.has_full_ridge
    if is_safe and output_count >= MIN_FLOAT32_OUTPUTS:
        logits_dtype = torch.float32
    if tolerance.relative < MIN_FLOAT32_GAP:
        logits_dtype = torch.float64
    prefers_float32_products = data.statistics.is_sparse and output_count > 1
    return Precision(
        logits_dtype, torch.float32, torch.float32 if prefers_float32_products else logits_dtype
    )
