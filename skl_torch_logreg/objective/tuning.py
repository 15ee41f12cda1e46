"""The constants that select an executor and a kernel's method. None of them decides convergence.

Work is counted in entries of X times outputs, and costs in multiply-adds on a dense entry.
"""

from typing import NamedTuple


class Tuning(NamedTuple):
    """A tuple, so that numba compiles the fields of `TUNING` as constants."""

    # Executors
    max_kernel_work: float = 6e5  # above this, the torch solver's threads and subsamples are faster
    repeated_work_factor: float = 4.0  # on `max_kernel_work`, for a batch, a path or a lasso
    max_kernel_parameters: int = 3000  # in an explicit Hessian of a working set
    max_densified_entries: int = 300_000  # a sparse X up to this size takes the dense kernel
    row_space_rows_per_output: int = 150  # up to which X @ X.T costs less than it saves
    task_entries: int = 2**20  # of X, over the problems of one task on the thread pool
    max_kernel_iterations: int = 50  # after which the torch solver continues
    max_batch_iterations: int = 30  # the same for a problem axis
    batch_quorum: float = 0.75  # the fraction of the problems whose line search or CG must be done
    max_polished_work: float = 1.3e6  # rows * parameters**2, up to which ten digits cost little

    # Methods
    far_decrease: float = 0.02  # a relative decrease above this outdates the Hessian
    negligible_curvature: float = 0.25  # of a row's Hessian term, relative to the ridge
    working_set_margin: float = 0.8  # abs(gradient) / lasso, from which a parameter may join
    min_working_set: int = 20
    max_cg_iterations: int = 100
    max_sweeps: int = 100  # of coordinate descent, in succession
    max_rounds: int = 30  # of first-order steps and Newton steps on the free set, for one direction

    # A lasso with many optima
    max_tied_parameters: int = 1000  # with more, the solver's own optimum is kept
    tie_margin: float = 0.02  # of abs(gradient) / lasso around one, for a parameter to be tied
    tie_pivot: float = 1e-9  # a smaller relative pivot of a Gram matrix is a linear dependence

    # Mini-batches
    min_level_width: float = 1e-3  # between an ordinal model's thresholds
    averaging_exponent: float = 1.5  # update t has a weight of about t ** 1.5 in the average

    # The kernels' cost model
    gram_speedup: float = 2.5  # of a tiled Gram matrix's multiply-add
    sparse_entry_cost: float = 8.0
    evaluation_row_cost: float = 25.0  # the exponential and logarithm of one logit
    cg_products_per_step: float = 6.0  # assumed until some have been counted
    sweeps_per_step: float = 12.0  # the same for coordinate descent


TUNING = Tuning()
