"""Selection of the optimisation method, and fallback to a more robust one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ..objective.result import Method
from ..objective.tuning import TUNING
from ..operators.data import LocalData
from ..operators.hardware import CPU_THROUGHPUT
from ..operators.problem_axis import SharedOperator
from ..operators.shard import Shard
from .costs import MAX_EXPLICIT_PARAMS, TYPICAL_CG_ITERATIONS
from .objective import Objective
from .precision import Precision
from .preconditioners.class_blocks import ClassBlocks
from .preconditioners.diagonal import DiagonalPreconditioner
from .preconditioners.mean_hessian import MeanHessian
from .preconditioners.sampled_hessian import SampledHessian, get_initial_sample_size
from .steps.base import Step
from .steps.lbfgs import LBFGS
from .steps.newton import Newton
from .steps.newton_cg import NewtonCG
from .steps.proximal_newton import ProximalNewton
from .steps.stiff_block import StiffBlockStep

_TYPICAL_NEWTON_ITERATIONS = 6  # Hessian evaluations per fit
_MAX_CORRELATION = 1.25  # the mean squared eigenvalue of a near-identity correlation matrix


class ProblemProperties:
    """The properties of a problem that determine its method."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self.costs = objective, objective.costs
        self.is_nearly_separable = False
        self.is_smooth = objective.penalty.is_smooth
        self.is_dense = not objective.data.statistics.is_sparse
        self.is_single_output = objective.layout.output_count == 1
        self.can_factorize = self.costs.can_factorize
        # Conjugate gradients would amplify the rounding errors of collinear, unpenalised columns.
        self.needs_newton = self.can_factorize and objective.may_separate

    @cached_property
    def prefers_approximation(self) -> bool:
        """Whether the problem is smooth, and Newton's method would be slow."""
        is_slow = self.costs.has_costly_hessian or not self.can_factorize
        return self.is_smooth and self._objective.is_convex and is_slow

    @cached_property
    def sampled_hessian_passes(self) -> float:
        """The cost of a sampled Hessian, in passes over X."""
        return self.costs.estimate_sampled_hessian_passes(get_initial_sample_size(self.costs))

    @property
    def is_uncorrelated(self) -> bool:
        objective = self._objective
        is_tall = objective.data.statistics.row_count >= 3 * objective.layout.feature_count
        if not (self.is_dense and self.is_single_output and is_tall and objective.has_full_ridge):
            return False
        correlation_sum, shard_count = objective.data.sum_shards(
            Shard.estimate_correlation
        ).tolist()
        return bool(correlation_sum <= _MAX_CORRELATION * shard_count)

    @property
    def has_cheap_mean_hessian(self) -> bool:
        """Whether the problems share X, and their mean Hessian costs only a few products."""
        data, costs = self._objective.data, self.costs
        is_shared = isinstance(data, LocalData) and isinstance(data.shard.design, SharedOperator)
        if not is_shared or self._objective.cache.has_orthogonal_columns:
            return False
        feature_count = costs.layout.feature_count
        build_cost = (
            costs.statistics.row_count * costs.gram_row_cost
            + feature_count**3 / CPU_THROUGHPUT.float64
        )
        product_cost = 4 * costs.statistics.stored_count / costs.statistics.throughput.float64
        return build_cost <= TUNING.cg_products_per_step * data.problem_shape[0] * product_cost

    @property
    def can_sample(self) -> bool:
        is_tall = self._objective.layout.size <= self._objective.data.statistics.row_count
        # With many classes or sparse rows, later entries of `METHODS` have cheaper iterations.
        max_passes = TYPICAL_CG_ITERATIONS if self.is_dense and self.is_single_output else 4
        return self.can_factorize and is_tall and self.sampled_hessian_passes <= max_passes

    @property
    def supports_class_blocks(self) -> bool:
        # Most principal directions of a wide X have no variance, but would cost as much to find.
        max_feature_count = min(MAX_EXPLICIT_PARAMS, 4 * self.costs.statistics.row_count)
        is_small = self.costs.layout.feature_count <= max_feature_count
        has_blocks = not self.is_single_output or (
            self.is_nearly_separable and not self.costs.layout.has_shared_output
        )
        return self.is_dense and has_blocks and is_small

    @property
    def class_blocks_cost(self) -> float:
        """The estimated cost of a complete fit with class blocks."""
        setup_cost = (
            self.costs.principal_directions_cost if self.supports_class_blocks else float("inf")
        )
        return setup_cost + TYPICAL_CG_ITERATIONS * self.costs.evaluation_cost

    @property
    def prefers_class_blocks(self) -> bool:
        costs = self.costs
        max_passes = TYPICAL_CG_ITERATIONS / (1 if self.is_nearly_separable else 2)
        is_cheap = costs.principal_directions_cost <= max_passes * costs.evaluation_cost
        is_tall = costs.statistics.row_count > 2 * costs.layout.feature_count
        return self.supports_class_blocks and is_cheap and (is_tall or self.is_nearly_separable)


@dataclass(frozen=True)
class Candidate:
    method: Method
    is_applicable: Callable[[ProblemProperties], bool]
    create_step: Callable[[Objective, Precision], Step]
    max_iterations: float = float("inf")  # leaves most of max_iter to the next method
    is_approximate: bool = False  # if so, limited to Newton's cost and `get_cost_limit`
    get_cost_limit: Callable[[ProblemProperties], float] = lambda _: float("inf")


# A fit starts with the first applicable method, and falls back to the next one on failure.
METHODS = (
    Candidate(
        Method("torch", "lbfgs", "diagonal"),
        lambda properties: properties.sampled_hessian_passes > 1 and properties.is_uncorrelated,
        lambda objective, _: LBFGS(objective, DiagonalPreconditioner(objective)),
        20,
        True,
    ),
    Candidate(
        Method("torch", "lbfgs", "sampled Hessian"),
        lambda properties: (
            properties.can_sample
            and not (properties.is_nearly_separable and properties.prefers_class_blocks)
        ),
        lambda objective, precision: LBFGS(objective, SampledHessian(objective, precision)),
        30,
        True,
    ),
    Candidate(
        Method("torch", "lbfgs", "class blocks"),
        lambda properties: properties.prefers_class_blocks and not properties.is_nearly_separable,
        lambda objective, precision: LBFGS(objective, ClassBlocks(objective, precision)),
        25,
        True,
    ),
    Candidate(
        Method("torch", "newton-cg", "diagonal"),
        lambda properties: not properties.prefers_class_blocks,
        NewtonCG,
        30,
        True,
        lambda properties: properties.class_blocks_cost,
    ),
    Candidate(
        Method("torch", "newton-cg", "class blocks"),
        lambda properties: properties.supports_class_blocks and not properties.needs_newton,
        lambda objective, precision: NewtonCG(
            objective, precision, ClassBlocks(objective, precision, is_newton=True)
        ),
        100,
        True,
    ),
    Candidate(
        Method("torch", "newton-cholesky"),
        lambda properties: properties.is_smooth and properties.can_factorize,
        Newton,
    ),
    Candidate(
        Method("torch", "newton-cg", "exact block"),
        lambda properties: properties.is_smooth and not properties.can_factorize,
        lambda objective, precision: StiffBlockStep(
            objective,
            precision,
            ClassBlocks(objective, precision, is_newton=True)
            if ProblemProperties(objective).supports_class_blocks
            else None,
        ),
    ),
    Candidate(
        Method("torch", "newton-cd-gram"),
        lambda properties: not properties.is_smooth,
        lambda objective, _: ProximalNewton(objective),
        15,
    ),
    Candidate(
        Method("torch", "newton-cd-gram", "exact"),
        lambda properties: not properties.is_smooth,
        lambda objective, _: ProximalNewton(objective, is_exact=True),
    ),
)
BATCH_METHODS = (
    Candidate(
        Method("torch", "newton-cg", "mean Hessian"),
        lambda properties: properties.has_cheap_mean_hessian,
        lambda objective, precision: NewtonCG(
            objective, precision, MeanHessian(objective, precision)
        ),
    ),
    Candidate(Method("torch", "newton-cg", "diagonal"), lambda _: True, NewtonCG),
)


class MethodSelector:
    """Tracks a fit's current method and accumulated cost."""

    def __init__(self, objective: Objective, precision: Precision) -> None:
        self.total_cost, self._index, self._iteration_count = 0.0, -1, 0
        self._objective = objective
        self._precision = precision
        self._properties = ProblemProperties(objective)
        self._candidates = BATCH_METHODS if objective.data.problem_shape else METHODS
        self.methods: list[Method] = []  # in the order of use
        self.select_next_method()

    @property
    def candidate(self) -> Candidate:
        return self._candidates[self._index]

    def select_for_separable_classes(self) -> None:
        """Choose the first method again. L-BFGS cannot follow the rows that enter the margin."""
        self._properties.is_nearly_separable, self._index = True, -1
        self.methods.pop()
        self.select_next_method()

    def select_next_method(self) -> bool:
        """Switch to the next applicable method, or restart the current one and return False."""
        properties = self._properties
        allows_approximation = properties.prefers_approximation and not self._exceeds_newton_cost()
        for index, candidate in enumerate(self._candidates[self._index + 1 :], self._index + 1):
            is_allowed = allows_approximation or not candidate.is_approximate
            if is_allowed and candidate.is_applicable(properties):
                self._index, self._iteration_count = index, 0
                self.methods.append(candidate.method)
                self.restart(self._objective, self._precision)
                return True
        self.restart(self._objective, self._precision)
        return False

    def restart(self, objective: Objective, precision: Precision) -> None:
        self._objective, self._precision = objective, precision
        self.step = self.candidate.create_step(objective, precision)

    def record_step(self, evaluation_count: int) -> float:
        """Count the last iteration, and return its cost."""
        cost = self.step.total_cost + evaluation_count * self._properties.costs.evaluation_cost
        self.step.total_cost = 0.0
        self._iteration_count += 1
        self.total_cost += cost
        return cost

    def exceeds_limits(self) -> bool:
        candidate = self.candidate
        exceeds_iteration_limit = self._iteration_count >= candidate.max_iterations
        if candidate.is_approximate:
            exceeds_cost_limit = self.total_cost > candidate.get_cost_limit(self._properties)
            return exceeds_iteration_limit or exceeds_cost_limit or self._exceeds_newton_cost()
        costs = self.step.costs  # with a lasso, for the working set
        return exceeds_iteration_limit and (
            self.total_cost > _TYPICAL_NEWTON_ITERATIONS * costs.estimate_exact_step_cost()
            or not costs.can_factorize
        )

    def _exceeds_newton_cost(self) -> bool:
        costs = self._properties.costs
        newton_cost = _TYPICAL_NEWTON_ITERATIONS * (
            costs.estimate_hessian_cost() + costs.evaluation_cost
        )
        return costs.can_factorize and self.total_cost > newton_cost
