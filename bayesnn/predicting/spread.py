"""How far the draws of a model's weights move its outputs, and what that costs in likelihood."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.likelihoods import Likelihood
from bayesnn.sampling.calls import call_model, cloned, device_of
from bayesnn.sampling.draws import sample_outputs
from bayesnn.sampling.evaluating import evaluating, seeded_generators
from bayesnn.sampling.modes import posterior_mean


class Spread(NamedTuple):
    """A batch's outputs at the mean weights, and how each draw changes them."""

    centre: Tensor
    changes: Tensor
    target: Tensor

    @classmethod
    def of(
        cls, model: nn.Module, inputs: Any, target: Tensor, num_samples: int, seed: int = 0
    ) -> "Spread":
        """The noise comes from `seed`, and no later draw feels it."""
        with evaluating(model) as state, seeded_generators(seed, device_of(model)):
            with posterior_mean(model):
                centre = call_model(model, cloned(inputs)).clone()
            state.restore()
            outputs = torch.cat(list(sample_outputs(model, [inputs], num_samples, state)))
        changes = (outputs - centre).masked_fill(outputs == centre, 0)  # A logit may be -inf.
        return cls(centre, changes, target)

    def log_probs(self, likelihood: Likelihood) -> Tensor:
        """Of shape (2 × draws, examples). Each change is also mirrored, to cancel noise."""
        outputs = self.centre + torch.cat([self.changes, -self.changes])
        return torch.stack([likelihood.log_prob(output, self.target) for output in outputs])

    @torch.no_grad()
    def excess_nll(self, likelihood: Likelihood) -> Tensor:
        """How much higher each example's NLL is under the draws than at the means."""
        return (likelihood.log_prob(self.centre, self.target) - self.log_probs(likelihood)).mean(0)
