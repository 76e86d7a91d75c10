"""Running a model on any number of inputs: batch by batch, or under draws, block by block."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError, require_samples
from bayesnn.likelihoods import Likelihood, Prediction
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.predicting.batches import InputBatches
from bayesnn.predicting.cutting import BatchSize
from bayesnn.sampling.calls import Inputs, device_of, num_bytes, to_device
from bayesnn.sampling.draws import draws_at_once, free_posteriors, sample_outputs
from bayesnn.sampling.evaluating import evaluating, repeatable_noise
from bayesnn.sampling.memory import estimate_activations, free_bytes

# Beyond this many bytes of inputs and stacked outputs, a new block starts, with its own draws.
_BLOCK_BYTES = 2**29
_BLOCKS_IN_FREE_MEMORY = 8  # The limit on a GPU.

T = TypeVar("T")


def output_blocks(
    model: nn.Module,
    inputs: Inputs,
    likelihood: Likelihood,
    num_samples: int,
    batch_size: BatchSize = "auto",
    has_targets: bool | None = None,
    *,
    combine: Callable[[Iterator[Tensor]], T],
    seed: int | None = None,
) -> list[T]:
    """What `combine` gives for each block of examples. The other arguments are `predict`'s.

    `combine` gets a block's outputs in chunks of shape (draws, examples, ...). The model need not
    be Bayesian: each draw is then one more pass.
    """
    require_samples(num_samples)
    batches = InputBatches(model, inputs, batch_size, has_targets)
    parts: list[T] = []
    # The model may draw noise of its own, as MC dropout does.
    seeded = nullcontext() if seed is None else repeatable_noise(seed, device_of(model))
    with evaluating(model) as state, seeded:
        for block in _blocks(model, batches):
            outputs = sample_outputs(model, block, num_samples, state, seed)
            if not parts:
                first = next(outputs)
                batches.require_row_per_example(block, first[0])
                require_suitable_output(model, block[0], first[0], likelihood)
                outputs = itertools.chain([first], outputs)
                del first
            parts.append(combine(outputs))
    if not parts:
        raise InputError("there are no inputs to predict")
    return parts


def for_each_batch(
    compute: Callable[[Inputs], T],
    model: nn.Module,
    inputs: Inputs,
    batch_size: BatchSize = "auto",
    has_targets: bool | None = None,
) -> list[T]:
    """What `compute` gives for each batch, on the model's device, without gradients."""
    batches = InputBatches(model, inputs, batch_size, has_targets)
    parts: list[Any] = []
    first = None
    with torch.no_grad():
        for batch in batches:
            parts.append(compute(to_device(batch, device_of(model))))
            if len(parts) == 1:
                first = batch
            elif len(parts) == 2 and isinstance(parts[0], Prediction):
                both = Prediction.cat(parts)
                output = both.tensors()[0][(0,) * both.example_dim]
                batches.require_row_per_example([first, batch], output)
    if not parts:
        raise InputError("there are no inputs to predict")
    return parts


def _blocks(model: nn.Module, batches: Iterable[Inputs]) -> Iterator[list[Inputs]]:
    block, size, posteriors = [], 0, free_posteriors(model)
    # A batch's activations are gone before the next one runs. Only its last layer's outputs stay.
    last_layer = [posterior for posterior in posteriors if posterior.mean.ndim > 1][-1:]
    free = free_bytes(device_of(model))
    limit = _BLOCK_BYTES if free is None else free // _BLOCKS_IN_FREE_MEMORY
    for batch in batches:
        block.append(to_device(batch, device_of(model)))
        size += num_bytes(batch)
        if (stacked := draws_at_once(model, posteriors, batch)) > 1:
            size += 4 * stacked * (estimate_activations([q.mean for q in last_layer], batch) or 0)
        if size >= limit:
            yield block
            block, size = [], 0
    if block:
        yield block
