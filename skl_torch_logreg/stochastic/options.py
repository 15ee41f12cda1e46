"""What dense and sparse descent, and their trainers, need of an estimator's parameters."""

from typing import NamedTuple

from .rules import GradientDescent, UpdateRule


class DescentOptions(NamedTuple):
    rule: type[UpdateRule]
    batch_size: int
    lr: float | None  # None selects a rate that decays
    epoch_count: int  # over which it decays, or 0 in a stream
    seed: int

    @property
    def is_adaptive(self) -> bool:
        """Whether sparse descent divides its steps by the gradient's root mean square."""
        return self.rule is not GradientDescent
