"""`moment_outputs`: one pass of each network, and outputs sampled from its moments."""

from collections.abc import Iterator

from torch import Tensor, nn

from bayesnn.posteriors.slot import Hold
from bayesnn.predicting.moments.dispatch import Moments, NoRuleError, RandomTensor
from bayesnn.predicting.moments.noise import NUM_SAMPLES, antithetic_samples, samples_by_moments
from bayesnn.sampling.calls import Inputs, call_model, cloned
from bayesnn.sampling.draws import turns_of
from bayesnn.sampling.modes import holding


def moment_outputs(
    model: nn.Module, inputs: Inputs, num_samples: int = NUM_SAMPLES, variance_scale: float = 1.0
) -> Iterator[Tensor]:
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
    count = samples_by_moments(len(turns), num_samples)
    return (chunk for each in outputs for chunk in _sampled(each, count, variance_scale))


def _sampled(output: Tensor, num_samples: int, scale: float) -> Iterator[Tensor]:
    if not isinstance(output, RandomTensor):
        return iter([output[None]])
    mean, variance = output.moments
    std = (scale * variance).sqrt()
    return antithetic_samples(
        mean, mean.shape[1:].numel(), lambda e: std * e.view(-1, 1, *mean.shape[1:]), num_samples
    )
