"""The models as plain torch modules, and their losses."""

from torch import Tensor, nn
from torch.nn.functional import logsigmoid, one_hot

from ..objective.links import LogisticLink, MultilabelLink, OneVsRestLink, compute_ordinal_decision


class LogisticModule(nn.Module):
    """Maps raw features of shape (*, in_features) to the scores of `decision_function`.

    Those have shape (*,) for two classes, and otherwise (*, n_classes).
    """

    link = LogisticLink

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)

    def forward(self, X: Tensor) -> Tensor:
        return self.compute_decision(X.to(self.weight.dtype) @ self.weight.T + self.bias)

    def get_parameters(self) -> tuple[Tensor, Tensor]:
        return self.weight.detach(), self.bias.detach()

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def compute_decision(self, logits: Tensor) -> Tensor:
        return self.link.compute_decision(logits)


class OneVsRestModule(LogisticModule):
    link = OneVsRestLink


class MultilabelModule(LogisticModule):
    link = MultilabelLink


MODULE_TYPES = {
    module.link: module for module in (LogisticModule, OneVsRestModule, MultilabelModule)
}


class OrdinalModule(LogisticModule):
    """The bias is minus the thresholds. `ranks` holds each sorted label's index in the order."""

    ranks: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, ranks: Tensor) -> None:
        super().__init__(weight, bias)
        self.register_buffer("ranks", ranks)

    def compute_decision(self, logits: Tensor) -> Tensor:
        return compute_ordinal_decision(logits, self.ranks)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, n_levels={len(self.ranks)}"


class LogLoss(nn.Module):
    """The negative log-likelihood, from decision scores and class indices or proportions."""

    def forward(self, decision: Tensor, targets: Tensor) -> Tensor:
        return self.compute_row_losses(decision, targets).mean()

    @staticmethod
    def compute_row_losses(decision: Tensor, targets: Tensor) -> Tensor:
        return -gather_at_targets(LogisticLink.compute_log_probabilities(decision), targets)


class BinaryLogLosses(nn.Module):
    """The sum of one binary loss for each score, from class indices or a matrix of indicators."""

    def forward(self, decision: Tensor, targets: Tensor) -> Tensor:
        indicators = targets if targets.ndim == 2 else one_hot(targets, decision.shape[1])
        return -logsigmoid(decision * (2 * indicators - 1)).sum(1).mean()


def gather_at_targets(per_class: Tensor, targets: Tensor) -> Tensor:
    """Each row's value for its class, or the mean of its values under its proportions."""
    if targets.ndim == 2:
        return (per_class * targets).sum(1)
    return per_class.gather(1, targets.long()[:, None])[:, 0]


def compute_accuracies(decision: Tensor, targets: Tensor) -> Tensor:
    """Each row's proportion in the predicted class, which for a label is zero or one."""
    predicted = LogisticLink.predict_indices(decision)
    if targets.ndim == 2:
        return gather_at_targets(targets, predicted)
    return (predicted == targets).double()
