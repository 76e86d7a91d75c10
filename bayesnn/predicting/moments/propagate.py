"""`moment_outputs`: one pass of each network, with random values in place of its weights."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.kernels import HeapReserve
from bayesnn.posteriors import Posterior
from bayesnn.posteriors.correlated import CorrelatedPosterior
from bayesnn.posteriors.slot import Hold
from bayesnn.predicting import closed_form
from bayesnn.predicting.moments.dispatch import RandomTensor, refusing_overwrites
from bayesnn.predicting.moments.noise import NUM_SAMPLES, samples_by_moments
from bayesnn.predicting.moments.outputs import sampled
from bayesnn.predicting.moments.values import NoRuleError
from bayesnn.predicting.moments.weights import Weights
from bayesnn.sampling.calls import Inputs, call_model, cloned, device_of
from bayesnn.sampling.draws import turns_of
from bayesnn.sampling.evaluating import random_state, uncompiled
from bayesnn.sampling.modes import holding

_draws_nothing: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_heaps: weakref.WeakKeyDictionary[nn.Module, HeapReserve] = weakref.WeakKeyDictionary()


def moment_outputs(
    model: nn.Module, inputs: Inputs, num_samples: int = NUM_SAMPLES, variance_scale: float = 1.0
) -> Iterator[Tensor]:
    """The outputs for one batch, in chunks of shape (samples, examples, ...).

    Call it in eval mode and without gradients. The passes are over when it returns.

    Args:
        model: a network or a `Mixture`. One with nothing random gives one output.
        inputs: one batch, on the model's device. The model may write to it.
        num_samples: how many to sample, by `samples_by_moments`. The noise is the same in every
            call and for every row.
        variance_scale: a factor on the covariance of the last layer's outputs.

    Raises:
        NoRuleError: if moments cannot follow the model.
    """
    if torch.compiler.is_dynamo_compiling():  # It cannot follow a tensor that has no values.
        return torch.compiler.disable(_all_at_once)(model, inputs, num_samples, variance_scale)
    turns, parts = turns_of(model), []
    if any(isinstance(q, CorrelatedPosterior) for turn in turns for q in turn.free_posteriors):
        return closed_form.closed_form_outputs(model, inputs, num_samples, variance_scale)
    device = device_of(model).type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):  # Variances need float32.
            return _all_at_once(model, inputs, num_samples, variance_scale)
    count = samples_by_moments(len(turns), num_samples)
    for turn in turns:
        batch = inputs if turn is turns[-1] else cloned(inputs)
        with turn.taken():
            output = _one_pass(model, turn.network, turn.free_posteriors, batch)
        if isinstance(output, RandomTensor):
            parts.append(sampled(output.read(), count, variance_scale))
        else:
            parts.append(iter([output.expand(1 if len(turns) == 1 else count, *output.shape)]))
    if not torch.compiler.is_compiling() and device == "cpu":
        _heaps.setdefault(model, HeapReserve()).renew()
    return itertools.chain.from_iterable(parts)


def _all_at_once(*arguments: Any) -> Iterator[Tensor]:
    return iter(list(moment_outputs(*arguments)))


def _one_pass(
    model: nn.Module, network: nn.Module, posteriors: list[Posterior], inputs: Inputs
) -> Tensor:
    holds = [(q, Hold("weights", RandomTensor(Weights(q, model)))) for q in posteriors]
    is_eager = not torch.compiler.is_compiling()
    with holding(holds), refusing_overwrites(), uncompiled() if is_eager else nullcontext():
        # Only the first pass is checked, as another thread may use the generators too.
        if network in _draws_nothing or not is_eager:
            return call_model(model, inputs)
        before = random_state(device := device_of(model))
        output = call_model(model, inputs)
    if not torch.equal(before, random_state(device)):
        raise NoRuleError("random numbers that the model draws itself, as by dropout or draw()")
    _draws_nothing.add(network)
    return output
