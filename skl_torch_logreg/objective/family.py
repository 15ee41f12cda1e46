"""The model family: which loss a number of classes gets, and which parameters it has."""

from dataclasses import dataclass
from typing import Self

from .layout import Layout
from .losses import BinaryLoss, Loss, MultinomialLoss, OrdinalLoss

_LOSS_TYPES: dict[str, type[Loss]] = {
    "binary": BinaryLoss,
    "multinomial": MultinomialLoss,
    "ordinal": OrdinalLoss,
}


@dataclass(frozen=True)
class Family:
    name: str
    class_count: int

    @classmethod
    def select(cls, class_count: int, is_ordinal: bool = False) -> Self:
        """An ordinal model with two levels is binary."""
        if class_count <= 2:
            return cls("binary", class_count)
        return cls("ordinal" if is_ordinal else "multinomial", class_count)

    @property
    def loss_type(self) -> type[Loss]:
        return _LOSS_TYPES[self.name]

    @property
    def output_count(self) -> int:
        """The number of rows of coefficients."""
        return self.class_count if self.name == "multinomial" else 1

    @property
    def logit_count(self) -> int:
        return self.class_count if self.name == "multinomial" else self.class_count - 1

    def create_layout(self, feature_count: int, has_intercept: bool) -> Layout:
        return Layout(feature_count, self.output_count, self.logit_count if has_intercept else 0)
