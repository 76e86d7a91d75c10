"""Training all of a mixture's components in each step, and small ones as batched products."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bayesnn.convert.model import copy_of
from bayesnn.inference.objectives import ELBOLoss, Objective
from bayesnn.posteriors import GaussianPosterior, Posterior, require_posteriors
from bayesnn.posteriors.mixture import Mixture
from bayesnn.sampling.calls import arguments_of, call_model, cloned, logits_of
from bayesnn.training.options import TrainerOptions
from bayesnn.training.step import Step

# Above this many weights, a component's arithmetic outweighs the overhead that stacking saves.
_MAX_STACKED_WEIGHTS = 2**18


def can_train_together(objective: Objective) -> bool:
    """Whether the loss is the mean of the components' own negative ELBOs."""
    model = objective.model
    if type(objective) is not ELBOLoss or not isinstance(model, Mixture):
        return False
    return sum(len(require_posteriors(part)) for part in model) == len(require_posteriors(model))


class MixtureStep(Step):
    """A step on the components' outputs laid end to end, as one model with that much more data."""

    def __init__(self, objective: Objective, options: TrainerOptions, device: torch.device) -> None:
        self.whole, mixture = objective, objective.model
        assert isinstance(mixture, Mixture)
        self.count = len(mixture)
        self.joined = Stacked(mixture) if can_stack(mixture) else InTurn(mixture)
        num_data = self.count * objective.num_data
        joined = ELBOLoss(self.joined, objective.likelihood, num_data, beta=options.beta)
        super().__init__(joined, options, device)
        if isinstance(self.joined, Stacked):
            self.posteriors = []  # Each component's call holds its own draw.

    def __call__(self, inputs: Any, target: Tensor) -> Tensor:
        if self.whole.beta is not self.objective.beta:  # A callback has set it.
            self.set_beta(float(self.whole.beta))
        terms = super().__call__((inputs,), torch.cat([target] * self.count))
        return torch.cat([terms[:2], terms[2:] / self.count])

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


class Stacked(nn.Module):
    """One network whose parameters have a leading dimension for the components."""

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        self.network = copy_of(mixture[0]).train()
        self._components = list(mixture)
        for stack, parts in self._pairs():
            stack.data = torch.stack([part.detach() for part in parts])

    def forward(self, inputs: Any) -> Tensor:
        def call(tensors: dict[str, Tensor]) -> Tensor:
            return logits_of(functional_call(self.network, tensors, *arguments_of(inputs)))

        stacks: dict[str, Tensor] = dict(self.network.named_parameters())
        return torch.vmap(call, randomness="different")(stacks).flatten(0, 1)

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Make the components' parameters views of the stacks, so that each sees every update."""
        try:
            for stack, parts in self._pairs():
                for row, part in zip(stack.detach(), parts, strict=True):
                    part.data = row
            yield
        finally:
            for _, parts in self._pairs():
                for part in parts:
                    part.data = part.data.clone()

    def _pairs(self) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
        parts = zip(*(component.parameters() for component in self._components), strict=True)
        return zip(self.network.parameters(), parts, strict=True)


def can_stack(mixture: Mixture) -> bool:
    """Whether the components are small dense networks that differ only in their parameters."""
    first = mixture[0]
    return (
        len(mixture) > 1
        and sum(q.mean.numel() for q in require_posteriors(first)) <= _MAX_STACKED_WEIGHTS
        and all(map(_suits_stacking, first.modules()))
        and all(_is_twin(first, other) for other in mixture[1:])
        and len(list(mixture.parameters())) == len(mixture) * len(list(first.parameters()))
    )


def _suits_stacking(module: nn.Module) -> bool:
    """Code of the user's own may hold anything, and stacked convolutions are no faster."""
    if isinstance(module, GaussianPosterior):
        return (
            type(module) is GaussianPosterior and module.mean.ndim <= 2 and module.fixed_row is None
        )
    home = getattr(module, "plain_class", type(module)).__module__.startswith(
        ("torch.nn.", "bayesnn.")
    )
    has_state = getattr(module, "track_running_stats", False) or isinstance(module, nn.RNNBase)
    return home and not has_state and not isinstance(module, Posterior)


def _is_twin(first: nn.Module, other: nn.Module) -> bool:
    if repr(first) != repr(other):
        return False
    flags = ([(p.requires_grad, p.dtype) for p in model.parameters()] for model in (first, other))
    buffers = zip(first.buffers(), other.buffers(), strict=True)
    return next(flags) == next(flags) and all(torch.equal(*pair) for pair in buffers)
