"""Training all of a mixture's components in each step."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn._torch import tree_map_only
from bayesnn.elbo import ELBOLoss, Objective
from bayesnn.likelihoods.weights import Target
from bayesnn.posteriors import Mixture, require_posteriors
from bayesnn.sampling.calls import call_model, cloned
from bayesnn.training.optimizer import OptimizerFactory
from bayesnn.training.options import TrainerOptions
from bayesnn.training.stacking import Stacked, can_stack
from bayesnn.training.step import Step


def can_train_together(objective: Objective) -> bool:
    """Whether the loss is the mean of the components' own negative ELBOs."""
    model = objective.model
    if type(objective) is not ELBOLoss or not isinstance(model, Mixture):
        return False
    return sum(len(require_posteriors(part)) for part in model) == len(require_posteriors(model))


class MixtureStep(Step):
    """A step on the components' outputs laid end to end, as one model with that much more data.

    Its loss is the mean of the components' losses, so each gets that share of its own gradient.
    """

    def __init__(
        self,
        objective: Objective,
        options: TrainerOptions,
        device: torch.device,
        factory: OptimizerFactory | None = None,
    ) -> None:
        self.whole, mixture = objective, objective.model
        assert isinstance(mixture, Mixture)
        self.count = len(mixture)
        # A clip, or the user's optimiser, might treat a stack of tensors as one.
        is_stacked = options.max_grad_norm is None and factory is None and can_stack(mixture)
        self.joined = Stacked(mixture) if is_stacked else InTurn(mixture)
        num_data = self.count * objective.num_data
        joined = ELBOLoss(self.joined, objective.likelihood, num_data, beta=options.beta)
        super().__init__(joined, options, device, factory)
        if isinstance(self.joined, Stacked):
            self.posteriors = []  # Each component's call holds its own draw.

    def __call__(self, inputs: Any, target: Target, *more: tuple[Any, Target]) -> Tensor:
        if self.whole.beta is not self.objective.beta:  # A callback has set it.
            self.set_beta(float(self.whole.beta))
        if isinstance(self.joined, Stacked):
            self.joined.follow_freezing()
        terms = super().__call__(inputs, target, *more)
        return torch.cat([terms[:2], terms[2:] / self.count])

    def arranged(self, inputs: Any, target: Target) -> tuple[Any, Target]:
        return (inputs,), tree_map_only(Tensor, lambda own: torch.cat([own] * self.count), target)

    def clip(self, max_norm: float) -> None:
        for component in self.whole.model.children():
            nn.utils.clip_grad_norm_(component.parameters(), max_norm / self.count)
        nn.utils.clip_grad_norm_(list(self.whole.likelihood.parameters()), max_norm)

    def set_beta(self, beta: float) -> None:
        super().set_beta(beta)
        self.whole.beta = self.objective.beta

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self.joined.sharing() if isinstance(self.joined, Stacked) else super().running()


class InTurn(nn.Module):
    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        self.components = nn.ModuleList(mixture)

    def forward(self, inputs: Any) -> Tensor:
        return torch.cat([call_model(component, cloned(inputs)) for component in self.components])
