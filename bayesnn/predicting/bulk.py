"""Running a model under fresh draws on any number of inputs, a block of batches at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import Tensor, nn

from bayesnn.errors import InputError, require_samples
from bayesnn.likelihoods import Likelihood
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.predicting.batches import InputBatches
from bayesnn.predicting.cutting import BatchSize
from bayesnn.sampling.calls import Inputs, device_of, num_bytes, to_device
from bayesnn.sampling.draws import draws_at_once, free_posteriors, sample_outputs
from bayesnn.sampling.evaluating import evaluating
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
    combine: Callable[[Iterable[Tensor]], T],
) -> list[T]:
    """What `combine` gives for each block of examples. The other arguments are `predict`'s.

    `combine` gets a block's outputs in chunks of shape (draws, examples, ...). The model need not
    be Bayesian: each draw is then one more pass.
    """
    require_samples(num_samples)
    batches = InputBatches(model, inputs, batch_size, has_targets)
    parts: list[T] = []
    with evaluating(model) as state:
        for block in _blocks(model, batches):
            outputs = sample_outputs(model, block, num_samples, state)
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
