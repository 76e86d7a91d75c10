"""Running a mixture's small components as one network, by batched matrix products."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bayesnn import _torch
from bayesnn.convert.model import copy_of
from bayesnn.errors import InputError
from bayesnn.posteriors import (
    GaussianPosterior,
    LearnedPrior,
    Mixture,
    Posterior,
    require_posteriors,
)
from bayesnn.sampling.calls import arguments_of, logits_of
from bayesnn.sampling.one_draw import OneDrawPerCall

# Above this many weights, a component's arithmetic outweighs the overhead that stacking saves.
_MAX_STACKED_WEIGHTS = 2**18


class Stacked(nn.Module):
    """One network whose parameters have a leading dimension for the components."""

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        self.network = copy_of(mixture[0]).train()
        parts = zip(*(component.parameters() for component in mixture), strict=True)
        self._pairs = list(zip(self.network.parameters(), parts, strict=True))
        for stack, own in self._pairs:
            stack.data = torch.stack([part.detach() for part in own])
        for posterior in require_posteriors(self.network):
            if isinstance(posterior.prior, LearnedPrior):
                posterior.prior = _LearnedByEach()

    def forward(self, inputs: Any) -> Tensor:
        def call(tensors: dict[str, Tensor]) -> Tensor:
            return logits_of(functional_call(self.network, tensors, *arguments_of(inputs)))

        stacks: dict[str, Tensor] = dict(self.network.named_parameters())
        return torch.vmap(call, randomness="different")(stacks).flatten(0, 1)

    def follow_freezing(self) -> None:
        """Freeze what a callback has frozen in the components."""
        for stack, parts in self._pairs:
            if any(part.requires_grad != parts[0].requires_grad for part in parts):
                raise InputError("the components train together; freeze the same layers in each")
            stack.requires_grad_(parts[0].requires_grad)

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Make the components' parameters views of the stacks, so that each sees every update."""
        try:
            for stack, parts in self._pairs:
                for row, part in zip(stack.detach(), parts, strict=True):
                    part.data = row
            yield
        finally:
            for _, parts in self._pairs:
                for part in parts:
                    part.data = part.data.clone()


class _LearnedByEach(LearnedPrior):
    """Each component of a stack has its own variance."""

    def variance(self, posterior: Any) -> Tensor:
        moments = posterior.mean.square() + posterior.variance(posterior.mean.dtype)
        return moments.mean(list(range(1, moments.ndim)), keepdim=True)


def can_stack(mixture: Mixture) -> bool:
    """Whether the components are small Bayesian dense networks that differ only in their values."""
    first, posteriors = mixture[0], require_posteriors(mixture[0])
    return (
        len(mixture) > 1
        and sum(q.mean.numel() for q in posteriors) <= _MAX_STACKED_WEIGHTS
        and len(list(mixture.parameters())) == len(mixture) * 2 * len(posteriors)
        and all(_suits_stacking(module) for part in mixture for module in part.modules())
        and all(_is_twin(first, other) for other in mixture[1:])
    )


def _suits_stacking(module: nn.Module) -> bool:
    """Code of the user's own may hold anything, and stacked convolutions are no faster."""
    if not all(map(OneDrawPerCall.owns, _torch.hooks_of(module))):
        return False
    if isinstance(module, Posterior):
        is_dense = type(module) is GaussianPosterior and module.mean.ndim in (1, 2)
        has_hooks = any(map(_torch.has_gradient_hooks, module.parameters()))
        return is_dense and module.fixed_row is None and not has_hooks
    home = getattr(module, "plain_class", type(module)).__module__
    writes = getattr(module, "track_running_stats", False) or getattr(module, "inplace", False)
    fails_under_vmap = isinstance(module, nn.RNNBase | nn.RReLU)
    return home.startswith(("torch.nn.", "bayesnn.")) and not writes and not fails_under_vmap


def _is_twin(first: nn.Module, other: nn.Module) -> bool:
    def settings(model: nn.Module) -> Any:
        return repr(model), [(p.requires_grad, p.dtype) for p in model.parameters()]

    buffers = zip(first.buffers(), other.buffers(), strict=True)
    return settings(first) == settings(other) and all(torch.equal(*pair) for pair in buffers)
