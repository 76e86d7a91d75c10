"""`predict`: the predictive distribution for any number of inputs."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils.data import DataLoader, Dataset, TensorDataset

from bayesnn.errors import InputError, require_samples
from bayesnn.likelihoods import (
    ClassPrediction,
    DistributionPrediction,
    Likelihood,
    LikelihoodLike,
    NumericPrediction,
    Prediction,
)
from bayesnn.likelihoods.base import PredictionT
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.likelihoods.pairing import given_or_default
from bayesnn.posteriors import require_posteriors
from bayesnn.predicting import loaders
from bayesnn.predicting.batches import batch_slices, plain_inputs, split_batch
from bayesnn.predicting.cutting import (
    DEFAULT_BATCH_SIZE,
    BatchSize,
    require_batch_size,
    rows_at_once,
)
from bayesnn.predicting.width import warn_if_never_fitted
from bayesnn.sampling.calls import (
    as_inputs,
    common_length,
    device_of,
    is_encoder_decoder,
    num_bytes,
    take,
    tensors_in,
    to_device,
)
from bayesnn.sampling.draws import (
    activations_per_draw,
    draws_at_once,
    free_posteriors,
    require_joinable,
    sample_outputs,
)
from bayesnn.sampling.evaluating import evaluating
from bayesnn.sampling.memory import free_bytes

# Beyond this many bytes of inputs and stacked outputs, a new block starts, with its own draws.
_BLOCK_BYTES = 2**29
_BLOCKS_IN_FREE_MEMORY = 8  # The limit on a GPU.


@overload
def predict(
    model: nn.Module,
    inputs: Any,
    likelihood: None = None,
    *,
    num_samples: int = ...,
    batch_size: BatchSize = ...,
    has_targets: bool | None = ...,
) -> ClassPrediction: ...


@overload
def predict(
    model: nn.Module,
    inputs: Any,
    likelihood: Likelihood[PredictionT],
    *,
    num_samples: int = ...,
    batch_size: BatchSize = ...,
    has_targets: bool | None = ...,
) -> PredictionT: ...


@overload
def predict(
    model: nn.Module,
    inputs: Any,
    likelihood: Callable[[Tensor], Distribution],
    *,
    num_samples: int = ...,
    batch_size: BatchSize = ...,
    has_targets: bool | None = ...,
) -> Any: ...


def predict(
    model: nn.Module,
    inputs: Any,
    likelihood: Likelihood[PredictionT] | LikelihoodLike | None = None,
    *,
    num_samples: int = 32,
    batch_size: BatchSize = "auto",
    has_targets: bool | None = None,
) -> PredictionT | Prediction:
    """Average the model's predictions over `num_samples` draws of its weights.

    The model runs in eval mode without gradients, and is left as it was found.

    Args:
        model: a Bayesian model.
        inputs: a tensor, an array, a graph, a tuple of arguments, a dict of keywords, a `Dataset`
            or a loader of batches.
        likelihood: a `Likelihood`, or a function from an output to a distribution. By default it
            is the one that `load` restored, or else categorical.
        num_samples: draws of the weights. For a `Mixture` it is rounded up to a multiple of the
            components.
        batch_size: how many rows run at once. By default, all if they fit in memory. With `None`,
            or where a cut would change the outputs, as for a graph's nodes, the inputs run whole.
        has_targets: whether a data set's items end with a target, to be ignored. It is needed
            only if the model could take that item as an optional argument.

    Returns:
        The likelihood's prediction, such as a `ClassPrediction` or a `RegressionPrediction`, with a
        row for each example, on the model's device.
    """
    require_posteriors(model)
    warn_if_never_fitted(model, stacklevel=3)
    return predict_any(
        model,
        inputs,
        likelihood,
        num_samples=num_samples,
        batch_size=batch_size,
        has_targets=has_targets,
    )


def predict_any(
    model: nn.Module,
    inputs: Any,
    likelihood: LikelihoodLike | None = None,
    *,
    num_samples: int,
    batch_size: BatchSize = "auto",
    has_targets: bool | None = None,
) -> Prediction:
    """`predict` for any model, Bayesian or not: it averages `num_samples` passes."""
    likelihood = given_or_default(model, likelihood)
    likelihood.require_set()
    require_samples(num_samples)
    require_batch_size(batch_size)
    if type(inputs) is TensorDataset:  # Its rows may be a series too.
        inputs = _inputs_of(model, list(inputs.tensors), has_targets)
    elif isinstance(inputs, Dataset):
        inputs = DataLoader(
            inputs, DEFAULT_BATCH_SIZE if batch_size in ("auto", None) else batch_size
        )
    parts: list[Any] = []
    with evaluating(model) as state:
        for block in _blocks(model, _batches(model, inputs, batch_size, has_targets)):
            outputs = sample_outputs(model, block, num_samples, state)
            if not parts:
                first = next(outputs)
                _require_examples_first(inputs, block, first[0])
                require_suitable_output(model, block[0], first[0], likelihood)
                outputs = itertools.chain([first], outputs)
                del first
            parts.append(likelihood.combine(outputs))
    return joined(parts)


def _batches(
    model: nn.Module, inputs: Any, batch_size: BatchSize, has_targets: bool | None
) -> Iterable[Any]:
    if loaders.is_loader(inputs):
        if loaders.shuffles(inputs):
            raise InputError(
                "the loader shuffles, so the predictions would be in an unknown order; give "
                "loader.dataset, or a loader with shuffle=False"
            )
        batches = loaders.keeping_last_batch(inputs)
        return (as_inputs(model, _inputs_of(model, batch, has_targets)) for batch in batches)
    if isinstance(inputs, Mapping):
        inputs = _inputs_of(model, inputs, has_targets)
    inputs = as_inputs(model, inputs)
    # A lone vector may be one example without a batch dimension.
    is_vector = all(tensor.ndim == 1 for tensor in tensors_in(inputs))
    if is_vector or (size := rows_at_once(model, inputs, batch_size)) is None:
        return [inputs]
    return (take(inputs, rows) for rows in batch_slices(common_length(inputs) or 0, size))


def _require_examples_first(loader: Any, batches: list[Any], output: Tensor) -> None:
    """Refuse a loader's outputs if they were joined along time, or have lost their examples."""
    size = loader.batch_size if isinstance(loader, DataLoader) else None
    if size is None or len(batches) < 2:
        return
    # Nodes or tokens may lie end to end, and a collate_fn may have dropped examples.
    if loaders.has_a_row_per_index(loader):
        count = sum(common_length(batch) or size for batch in batches)
        has_a_row_each, has_lost_rows = len(output) == count, len(output) < count
    else:
        has_a_row_each, has_lost_rows = math.ceil(len(output) / size) == len(batches), False
    if has_lost_rows or (not has_a_row_each and size in output.shape[1:-1]):
        raise InputError(
            f"{len(batches)} batches of {size} examples gave outputs that join to shape "
            f"{tuple(output.shape)}; make the model put out a row for each example, or predict "
            "each batch by itself with batch_size=None"
        )


def joined(parts: list[Any]) -> Any:
    """The predictions for several sets of examples, as one."""
    if not parts:
        raise InputError("there are no inputs to predict")
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], DistributionPrediction):
        return DistributionPrediction(torch.cat([p.outputs for p in parts], 1), parts[0].likelihood)
    if not isinstance(parts[0], tuple) or not all(isinstance(f, Tensor) for f in parts[0]):
        raise InputError(
            f"inputs this large are predicted in parts, and a {type(parts[0]).__name__} cannot be "
            "joined; let combine() return a named tuple of tensors, or give fewer inputs"
        )
    example_dim = 1 if isinstance(parts[0], NumericPrediction) else 0
    fields = list(zip(*parts, strict=True))
    for field in fields:
        require_joinable([tensor.shape[example_dim:] for tensor in field])
    return type(parts[0])(*(torch.cat(field, example_dim) for field in fields))


def _inputs_of(model: nn.Module, batch: Any, has_targets: bool | None) -> Any:
    inputs, target = split_batch(batch)
    if target is None or has_targets or inputs is batch:
        return inputs
    parameters = inspect.signature(model.forward).parameters
    if has_targets is False:
        return plain_inputs(batch)
    if isinstance(batch, Mapping):
        (key,) = set(batch) - set(inputs)
        is_input = is_encoder_decoder(model) if key == "labels" else key in parameters
        return plain_inputs(batch) if is_input else inputs
    positional = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(positional) < len(batch) or not isinstance(batch[0], torch.Tensor):
        return inputs
    last = positional[len(batch) - 1]
    if last.default is not last.empty:
        raise InputError(
            f"each item's last tensor could be a target or the model's {last.name!r}; pass "
            "has_targets=True or False"
        )
    return batch


def _blocks(model: nn.Module, batches: Iterable[Any]) -> Iterator[list[Any]]:
    block, size, posteriors = [], 0, free_posteriors(model)
    # A batch's activations are gone before the next one runs. Only its last layer's outputs stay.
    last_layer = [posterior for posterior in posteriors if posterior.mean.ndim > 1][-1:]
    free = free_bytes(device_of(model))
    limit = _BLOCK_BYTES if free is None else free // _BLOCKS_IN_FREE_MEMORY
    for batch in batches:
        block.append(to_device(batch, device_of(model)))
        size += num_bytes(batch)
        if (stacked := draws_at_once(model, posteriors, batch)) > 1:
            size += 4 * stacked * (activations_per_draw(last_layer, batch) or 0)
        if size >= limit:
            yield block
            block, size = [], 0
    if block:
        yield block
