"""Training several dense networks as one, each without one fold of the rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn._torch import tree_map_only
from bayesnn.convert.model import copy_of
from bayesnn.elbo import ELBOLoss, Objective
from bayesnn.layers import BayesianLinear
from bayesnn.likelihoods.weights import Target
from bayesnn.posteriors import require_posteriors
from bayesnn.sampling.one_draw import OneDrawPerCall
from bayesnn.training.optimizer import OptimizerFactory
from bayesnn.training.options import TrainerOptions
from bayesnn.training.step import Step


class Folded(nn.Module):
    """Networks of dense layers as one stack, whose inputs are (rows, the fold of each).

    Network k never trains on fold `k % num_folds`. A `LearnedPrior` is shared by all of them.
    """

    learners: Tensor

    def __init__(self, networks: Sequence[nn.Module], num_folds: int) -> None:
        super().__init__()
        self.count, self.stack = len(networks), copy_of(networks[0])
        OneDrawPerCall.remove_from(self.stack)
        parts = (network.parameters() for network in networks)
        for stacked, *own in zip(self.stack.parameters(), *parts, strict=True):
            stacked.data = torch.stack([part.detach() for part in own])
        for layer in self.stack.modules():
            if isinstance(layer, BayesianLinear):
                layer.__class__ = _StackedLinear
        learners = [[k for k in range(self.count) if k % num_folds != f] for f in range(num_folds)]
        self.register_buffer("learners", torch.tensor(learners))

    def forward(self, rows: Tensor, folds: Tensor) -> Tensor:
        """For each row, the output of each network that learns it, or in eval mode of another."""
        outputs, each = self.stack(rows), torch.arange(len(rows), device=rows.device)
        if not self.training:
            return outputs[folds, each]
        return outputs[self.learners[folds], each[:, None]].flatten(0, 1)

    def copy_into(self, networks: Sequence[nn.Module]) -> None:
        for index, network in enumerate(networks):
            for stacked, own in zip(self.stack.parameters(), network.parameters(), strict=True):
                own.data = stacked.detach()[index].clone()
            for posterior in require_posteriors(network):
                posterior.trained_with = require_posteriors(self.stack)[0].trained_with


class FoldedStep(Step):
    """A step on the sum of the networks' negative ELBOs, each over its own rows."""

    def __init__(
        self,
        objective: Objective,
        options: TrainerOptions,
        device: torch.device,
        factory: OptimizerFactory | None = None,
    ) -> None:
        folded = objective.model
        assert isinstance(folded, Folded)
        self.count, self.repeats = folded.count, folded.learners.shape[1]
        num_data = self.repeats * objective.num_data
        joined = ELBOLoss(folded, objective.likelihood, num_data, beta=options.beta)
        super().__init__(joined, options, device, factory)
        self.posteriors = []  # Each is used once in a pass, so no draw needs holding.

    def __call__(self, inputs: Any, target: Target, *more: tuple[Any, Target]) -> Tensor:
        terms = super().__call__(inputs, target, *more)
        return torch.cat([terms[:2], terms[2:] / self.count])

    def arranged(self, inputs: Any, target: Target) -> tuple[Any, Target]:
        return inputs, tree_map_only(Tensor, lambda t: t.repeat_interleave(self.repeats, 0), target)


class _StackedLinear(BayesianLinear):
    """Its weight, its bias and its output have a leading dimension for the networks."""

    def _affine(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.expand(len(weight), -1, -1)
        return x.bmm(weight.mT) if bias is None else bias[:, None].baddbmm(x, weight.mT)
