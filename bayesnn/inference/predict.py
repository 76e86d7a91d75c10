"""`predict`: the predictive distribution for any number of inputs."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, overload

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from bayesnn.errors import InputError, require_count
from bayesnn.inference.batches import plain_inputs, split_batch
from bayesnn.likelihoods import (
    CategoricalLikelihood,
    ClassPrediction,
    Likelihood,
    Prediction,
    RegressionPrediction,
    require_likelihood,
)
from bayesnn.likelihoods.base import PredictionT
from bayesnn.posteriors import require_posteriors
from bayesnn.sampling.calls import common_length, device_of, take, tensors_in, to_device
from bayesnn.sampling.draws import (
    activations_per_draw,
    draws_at_once,
    free_posteriors,
    sample_outputs,
)
from bayesnn.sampling.evaluating import evaluating

DEFAULT_BATCH_SIZE = 512
# Beyond this many bytes of inputs and stacked outputs, a new block starts, with its own draws.
_BLOCK_BYTES = 2**29


@overload
def predict(
    model: nn.Module,
    inputs: Any,
    likelihood: None = None,
    *,
    num_samples: int = ...,
    batch_size: int | None = ...,
    has_targets: bool | None = ...,
) -> ClassPrediction: ...


@overload
def predict(
    model: nn.Module,
    inputs: Any,
    likelihood: Likelihood[PredictionT],
    *,
    num_samples: int = ...,
    batch_size: int | None = ...,
    has_targets: bool | None = ...,
) -> PredictionT: ...


def predict(
    model: nn.Module,
    inputs: Any,
    likelihood: Likelihood[PredictionT] | None = None,
    *,
    num_samples: int = 32,
    batch_size: int | None = DEFAULT_BATCH_SIZE,
    has_targets: bool | None = None,
) -> PredictionT | Prediction:
    """Average the model's predictions over `num_samples` draws of its weights.

    The model runs in eval mode without gradients, and is left as it was found.

    Args:
        model: a Bayesian model.
        inputs: a tensor, a tuple of arguments, a dict of keywords, a `Dataset` or a `DataLoader`.
        likelihood: categorical by default.
        num_samples: draws of the weights.
        batch_size: how many rows run at once. `None` never splits the inputs, for a model whose
            first dimension is not the batch.
        has_targets: whether a data set's items end with a target, to be ignored. It is needed
            only if the model could take that item as an optional argument.

    Returns:
        The likelihood's `ClassPrediction`, `BinaryPrediction` or `RegressionPrediction`, with a row
        for each example, on the model's device.
    """
    require_posteriors(model)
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
    likelihood: Likelihood | None = None,
    *,
    num_samples: int,
    batch_size: int | None = DEFAULT_BATCH_SIZE,
    has_targets: bool | None = None,
) -> Prediction:
    """`predict` for any model, Bayesian or not: it averages `num_samples` passes."""
    likelihood = CategoricalLikelihood() if likelihood is None else likelihood
    require_likelihood(likelihood)
    require_count("num_samples", num_samples)
    if batch_size is not None:
        require_count("batch_size", batch_size)
    if isinstance(inputs, Dataset):
        inputs = DataLoader(inputs, batch_size or DEFAULT_BATCH_SIZE)
    if isinstance(inputs, Mapping):
        inputs = _inputs_of(model, inputs, has_targets)
    if isinstance(inputs, DataLoader):
        batches: Iterator[Any] = (_inputs_of(model, batch, has_targets) for batch in inputs)
    else:
        batches = _sliced(inputs, batch_size)
    with evaluating(model):
        blocks = _blocks(model, batches)
        parts = [likelihood.combine(sample_outputs(model, block, num_samples)) for block in blocks]
    if not parts:
        raise InputError("there are no inputs to predict")
    if len(parts) == 1:
        return parts[0]
    example_dim = 1 if isinstance(parts[0], RegressionPrediction) else 0
    return type(parts[0])(*(torch.cat(field, example_dim) for field in zip(*parts, strict=True)))


def _inputs_of(model: nn.Module, batch: Any, has_targets: bool | None) -> Any:
    inputs, target = split_batch(batch)
    if target is None or has_targets:
        return inputs
    parameters = inspect.signature(model.forward).parameters
    if has_targets is False:
        return plain_inputs(batch)
    if isinstance(batch, Mapping):
        (key,) = set(batch) - set(inputs)
        return plain_inputs(batch) if key in parameters and key != "labels" else inputs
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


def _sliced(inputs: Any, batch_size: int | None) -> Iterator[Any]:
    if not tensors_in(inputs):
        raise InputError(
            f"inputs must be tensors, a Dataset or a DataLoader, got {type(inputs).__name__}; "
            "convert an array with torch.as_tensor"
        )
    length = common_length(inputs)
    # A lone vector may be one example without a batch dimension.
    is_vector = all(tensor.ndim == 1 for tensor in tensors_in(inputs))
    if batch_size is None or not length or is_vector:
        yield inputs
    else:
        yield from (take(inputs, slice(i, i + batch_size)) for i in range(0, length, batch_size))


def _blocks(model: nn.Module, batches: Iterator[Any]) -> Iterator[list[Any]]:
    block, size, posteriors = [], 0, free_posteriors(model)
    for batch in batches:
        block.append(to_device(batch, device_of(model)))
        size += sum(tensor.nbytes for tensor in tensors_in(batch))
        if (stacked := draws_at_once(model, posteriors, batch)) > 1:
            size += 4 * stacked * activations_per_draw(posteriors, batch)
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block
