"""Testing whether one model is nested in another, without storing their rows.

A model is nested if its logits lie in the affine span of the larger model's columns. A linear map
of the rows preserves that relation. A random map to more dimensions than the span has almost surely
keeps other logits outside the span. The map is a CountSketch with a fixed seed.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from ...lazy_imports import to_host
from ..model.fit import Fit
from ..model.identification import Identification

MAX_BUCKET_COUNT = 8192  # a power of two, so that every smaller bucket count divides it
_MIN_EXTRA_BUCKETS = 32  # beyond the number of columns
_RESIDUAL_TOLERANCE = 1e-4  # relative; above the rounding error of float32 features
_RANK_TOLERANCE = 1e-10


@dataclass(frozen=True)
class ModelSketch:
    """Sketches of the rows with positive weight. Trailing empty buckets are not stored."""

    checksum: float  # of the labels and the weights, in row order
    logits: NDArray[Any]  # of a random model in this family, in MAX_BUCKET_COUNT buckets
    logit_norm: float  # of the part of `logits` that comes from the free coefficients
    bucket_count: int
    # In `bucket_count` buckets:
    offset: NDArray[Any]  # the logits of the fixed coefficients
    columns: Any  # of the free coefficients, dense or sparse
    constant: NDArray[Any] | None  # the intercept's column

    @classmethod
    def build(cls, fit: Fit, identification: Identification) -> Self:
        X = to_host(fit.dataset.X)
        layout = fit.data.layout
        has_weight = fit.weights > 0
        rng = np.random.default_rng(0)
        row_count = int(np.count_nonzero(has_weight))
        buckets = np.resize(rng.permutation(min(row_count, MAX_BUCKET_COUNT)), row_count)
        multipliers = rng.uniform(-1, 1, row_count)
        multipliers += np.sign(multipliers)

        def compute_logits(params: NDArray[Any]) -> NDArray[Any]:
            coef = params[: layout.coef_count].reshape(layout.feature_count, layout.output_count)
            return X @ (coef[:, 1] - coef[:, 0] if layout.output_count > 1 else coef[:, 0])

        # The covariance's root gives equal weight to all directions, however collinear X is.
        root = identification.null_model_inverse.root
        logits = compute_logits(root @ rng.normal(size=root.shape[1]))[has_weight]
        if fit.spec.fit_intercept:
            logits -= logits.mean()
        logits = logits * (row_count**0.5 / (np.linalg.norm(logits) or 1))
        if fit.spec.fit_intercept:
            logits += 1.0
        logits *= multipliers
        fixed_params = np.where(fit.is_free, 0.0, fit.params.numpy())
        offset = np.zeros(row_count)
        if fixed_params.any():
            offset = multipliers * compute_logits(fixed_params)[has_weight]

        is_free = fit.is_free[: layout.coef_count].reshape(layout.feature_count, -1).any(1)
        bucket_count = 1 << int(is_free.sum() + _MIN_EXTRA_BUCKETS).bit_length()
        bucket_count = min(bucket_count, MAX_BUCKET_COUNT)
        coarse_buckets = buckets & (bucket_count - 1)
        projection = sparse.csc_array(
            (multipliers, coarse_buckets, np.r_[0, has_weight.cumsum()]),
            (min(bucket_count, row_count), X.shape[0]),
        )
        return cls(
            checksum=float(abs(multipliers) @ _encode_outcomes(fit)[has_weight]),
            logits=np.bincount(buckets, logits + offset),
            logit_norm=float(np.linalg.norm(logits)),
            bucket_count=bucket_count,
            offset=np.bincount(coarse_buckets, offset),
            columns=((projection.tocsr() if sparse.issparse(X) else projection) @ X)[:, is_free],
            constant=np.bincount(coarse_buckets, multipliers) if fit.spec.fit_intercept else None,
        )

    def has_same_rows(self, other: Self) -> bool:
        is_same_size = len(self.logits) == len(other.logits)
        return is_same_size and bool(np.isclose(self.checksum, other.checksum, 1e-12, 0))

    def contains(self, smaller: Self) -> bool:
        """Whether the logits of `smaller` lie in this model's span.

        With MAX_BUCKET_COUNT independent columns or more, the result is always True.
        """
        buckets = np.arange(len(smaller.logits)) % self.bucket_count
        target = np.bincount(buckets, smaller.logits) - self.offset
        columns = self.columns.toarray() if sparse.issparse(self.columns) else self.columns
        if self.constant is not None:  # centring keeps the rank of columns with large means
            unit_vector = self.constant / np.linalg.norm(self.constant)
            columns = np.column_stack(
                (unit_vector, columns - np.outer(unit_vector, unit_vector @ columns))
            )
        norms = np.linalg.norm(columns, axis=0)
        columns = columns / np.where(norms > 0, norms, 1)
        coef = linalg.lstsq(columns, target, _RANK_TOLERANCE, lapack_driver="gelsy")[0]
        residual_norm = np.linalg.norm(target - columns @ coef)
        return bool(residual_norm <= _RESIDUAL_TOLERANCE * smaller.logit_norm)


def _encode_outcomes(fit: Fit) -> NDArray[Any]:
    """One positive number for each row, from its weight and its label or proportions."""
    codes = np.arange(1.0, len(fit.dataset.classes) + 1)
    proportions = fit.dataset.proportions
    return fit.weights * (codes[fit.dataset.labels] if proportions is None else proportions @ codes)
