"""Cost model: estimated times in nanoseconds from a problem's shape. Only their ratios matter."""

from dataclasses import dataclass, replace

from ..objective.layout import Layout
from ..operators.design import MatrixStatistics
from ..operators.hardware import CPU_THROUGHPUT

MAX_EXPLICIT_PARAMS = 6000  # a Hessian of about 300 MB
TYPICAL_CG_ITERATIONS = 150  # on correlated dense columns
_FACTORIZATION_FLOPS = CPU_THROUGHPUT.float64  # a GPU gives little speedup here
_CALL_OVERHEAD = 80_000.0  # of the torch calls in one iteration


@dataclass(frozen=True)
class Costs:
    statistics: MatrixStatistics
    layout: Layout
    uses_float32: bool = False  # for the logits

    def restrict(self, feature_count: int) -> "Costs":
        """The costs for `feature_count` of the features."""
        return replace(self, layout=replace(self.layout, feature_count=feature_count))

    @property
    def can_factorize(self) -> bool:
        return self.layout.size <= MAX_EXPLICIT_PARAMS

    @property
    def has_cheap_hessian(self) -> bool:
        """Whether an exact Newton iteration costs little more than its call overhead."""
        return self.estimate_hessian_cost() <= 4 * _CALL_OVERHEAD

    @property
    def has_negligible_hessian_cost(self) -> bool:
        """Whether building and factorising the Hessian costs less than the call overhead."""
        return self.estimate_hessian_cost() <= _CALL_OVERHEAD

    @property
    def has_costly_hessian(self) -> bool:
        """Whether to approximate the Hessian. That converges more slowly on sparse columns."""
        pass_count = self.estimate_hessian_cost() / self.evaluation_cost
        return not self.has_cheap_hessian and pass_count > (5 if self.statistics.is_sparse else 2)

    @property
    def evaluation_cost(self) -> float:
        """The cost of one value and gradient, or of one Hessian-vector product."""
        statistics = self.statistics
        throughput = statistics.throughput
        output_count = self.layout.output_count
        bandwidth_ratio = CPU_THROUGHPUT.bytes / throughput.bytes
        if statistics.is_sparse:
            product_cost = statistics.stored_count * (0.5 + 0.1 * output_count) * bandwidth_ratio
        else:
            # On a CPU, the float32 speedup is negligible relative to the other costs.
            flops = (
                throughput.float32
                if self.uses_float32 and throughput != CPU_THROUGHPUT
                else throughput.float64
            )
            product_cost = (
                statistics.byte_count / throughput.bytes
                + statistics.stored_count * 4 * output_count / flops
            )
        logit_count = max(output_count, self.layout.intercept_count)
        pass_cost = statistics.row_count * (4 + 2 * logit_count) + self.layout.size * 4
        return (
            product_cost + pass_cost * min(bandwidth_ratio, 1) + _CALL_OVERHEAD + statistics.latency
        )

    @property
    def gram_row_cost(self) -> float:
        """The cost per row of one Gram matrix."""
        return min(self.statistics.estimate_gram_row_times(self.layout.feature_count))

    def estimate_hessian_cost(self, row_count: int | None = None) -> float:
        """The cost of building the Hessian from `row_count` rows (default: all) and factorising."""
        output_count, parameter_count = self.layout.output_count, self.layout.size
        gram_count = max(1, output_count * (output_count - 1) // 2)
        row_count = min(row_count or self.statistics.row_count, self.statistics.row_count)
        return (
            row_count * gram_count * self.gram_row_cost
            + parameter_count**3 / _FACTORIZATION_FLOPS
            + 6 * parameter_count**2
        )

    def estimate_exact_step_cost(self, stride: int = 1) -> float:
        """The cost of a Newton step on every `stride`-th row, with collinearity detection."""
        pass_cost = (
            self.estimate_hessian_cost(self.statistics.row_count // stride)
            + 3 * self.evaluation_cost / stride
        )
        return pass_cost + 5 * self.estimate_hessian_cost(1) + 8 * _CALL_OVERHEAD

    @property
    def qr_cost(self) -> float:
        """The extra cost of an exact lasso step on collinear columns, which uses QR."""
        return 10 * self.layout.size**3 / _FACTORIZATION_FLOPS

    def estimate_float32_hessian_cost(self, row_count: int | None = None) -> float:
        """As `estimate_hessian_cost`, but from float32 products, which speed up dense rows."""
        row_count = min(row_count or self.statistics.row_count, self.statistics.row_count)
        speedup = self.statistics.throughput.float32 / self.statistics.throughput.float64
        return self.estimate_hessian_cost(
            row_count if self.statistics.is_sparse else 1 + int(row_count / speedup)
        )

    def estimate_sampled_hessian_passes(self, row_count: int) -> float:
        """`estimate_float32_hessian_cost`, in passes over X."""
        return self.estimate_float32_hessian_cost(row_count) / self.evaluation_cost

    @property
    def row_space_cost(self) -> float:
        """The cost of computing and factorising X @ X.T."""
        row_count = self.statistics.row_count
        return (
            2 * self.layout.feature_count / self.statistics.throughput.float64
            + row_count / _FACTORIZATION_FLOPS
        ) * row_count**2

    @property
    def principal_directions_cost(self) -> float:
        feature_count = self.layout.feature_count
        return (
            min(self.statistics.row_count, 6 * feature_count) * self.gram_row_cost
            + feature_count**3 / 30
            + 20 * feature_count**2
        )
