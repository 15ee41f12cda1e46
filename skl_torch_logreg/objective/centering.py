"""The change of variables that absorbs the column means into the intercepts."""

from dataclasses import dataclass

from torch import Tensor

from .layout import Layout


@dataclass(frozen=True)
class Centering:
    """The centred logits are `(x - means) @ coef + intercept`, with `coef` unchanged.

    Every method modifies a flat parameter vector in place and returns it.
    """

    layout: Layout
    means: Tensor | None  # (n_features, 1) or (n_features, n_outputs); None disables centring

    def to_centered_params(self, params: Tensor) -> Tensor:
        return self._shift_intercepts(params, 1)

    def to_original_params(self, params: Tensor) -> Tensor:
        return self._shift_intercepts(params, -1)

    def to_centered_gradient(self, gradient: Tensor) -> Tensor:
        """The gradient with respect to the centred model's parameters."""
        return self._shift_coefs(gradient, -1)

    def to_uncentered_gradient(self, gradient: Tensor) -> Tensor:
        return self._shift_coefs(gradient, 1)

    def _shift_coefs(self, gradient: Tensor, sign: int) -> Tensor:
        if self.means is not None:
            coef, intercept = self.layout.split(gradient)
            coef.addcmul_(
                self.means, self.layout.sum_per_output(intercept).unsqueeze(-2), value=sign
            )
        return gradient

    def _shift_intercepts(self, params: Tensor, sign: int) -> Tensor:
        if self.means is not None:
            coef, intercept = self.layout.split(params)
            intercept.add_((self.means * coef).sum(-2), alpha=sign)
        return params
