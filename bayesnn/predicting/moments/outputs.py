"""`moment_outputs`: one pass of each network, and outputs sampled from its moments."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from bayesnn.posteriors.slot import Hold
from bayesnn.predicting.moments.dispatch import Moments, NoRuleError, RandomTensor
from bayesnn.sampling.calls import Inputs, call_model, cloned
from bayesnn.sampling.draws import turns_of
from bayesnn.sampling.modes import holding

_PAIRS = 16


def moment_outputs(model: nn.Module, inputs: Inputs) -> Iterator[Tensor]:
    """The outputs for one batch, in chunks of shape (draws, examples, ...)."""
    outputs, turns = [], turns_of(model)
    for turn in turns:
        holds = []
        for q in turn.free_posteriors:
            if not q.is_diagonal_gaussian:
                raise NoRuleError(f"a {type(q).__name__}")
            weights = RandomTensor(Moments(q.mean, q.variance(q.mean.dtype)))
            holds.append((q, Hold("weights", weights)))
        with turn.taken(), holding(holds):
            outputs.append(call_model(model, inputs if len(turns) == 1 else cloned(inputs)))
    return map(_sampled, outputs)


def _sampled(output: Tensor) -> Tensor:
    if not isinstance(output, RandomTensor):
        return output[None]
    mean, variance = output.moments
    source, size = random.Random(0), mean.shape[1:].numel()
    noise = torch.tensor([[source.gauss(0, 1) for _ in range(size)] for _ in range(_PAIRS)])
    noise = (noise * noise.square().mean(0).rsqrt()).to(mean).view(_PAIRS, 1, *mean.shape[1:])
    return mean + variance.sqrt() * torch.cat([noise, -noise])
