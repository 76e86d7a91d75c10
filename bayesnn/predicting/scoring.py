"""Batches on which a model and its likelihood give the scores of the whole data."""

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.likelihoods import Likelihood
from bayesnn.likelihoods.weights import values_of
from bayesnn.predicting.batches import Batches, Data
from bayesnn.predicting.cutting import DEFAULT_BATCH_SIZE, MAX_TRIAL_ROWS, BatchSize, rows_at_once
from bayesnn.sampling.calls import device_of, dtype_of
from bayesnn.sampling.evaluating import same_random_state


def scoring_batches(
    model: nn.Module,
    likelihood: Likelihood,
    data: Data,
    batch_size: BatchSize,
    *,
    takes_weights: bool = False,
    reach: int = MAX_TRIAL_ROWS,
) -> Batches:
    """Every example once. Tensors stay whole where a cut would change their scores."""
    batches = Batches(
        data,
        DEFAULT_BATCH_SIZE if batch_size == "auto" else batch_size or 2**62,
        device_of(model),
        dtype=dtype_of(model),
        takes_weights=takes_weights,
    )
    if batches.tensors is not None:
        batches.is_whole = rows_at_once(model, batches.tensors[0], batch_size, reach) is None
    keep_values_with_examples(model, likelihood, batches)
    return batches


def keep_values_with_examples(model: nn.Module, likelihood: Likelihood, batches: Batches) -> None:
    """Keep the data whole and in order, if the likelihood has a value for each example."""
    name = value_per_example(model, likelihood, batches)
    if name is None:
        return
    if batches.tensors is None:
        raise InputError(
            f"the likelihood's {name} has a value for each example, which batches would part from "
            "its example; give the data as one (x, y) pair of tensors"
        )
    batches.is_whole = True


def value_per_example(model: nn.Module, likelihood: Likelihood, batches: Batches) -> str | None:
    """The name of a tensor in the likelihood, such as a known noise, with a row per example."""
    tensors = vars(likelihood) | dict(likelihood.named_buffers())
    tensors |= dict(likelihood.named_parameters(recurse=False))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or not tensor.ndim or name == "class_weights":
            continue
        with same_random_state(model), torch.no_grad():
            if 1 < len(tensor) == batches.num_examples and tensor.numel() > _target_size(batches):
                return name.removeprefix("log_")
    return None


def _target_size(batches: Batches) -> int:
    _, target = batches.tensors or next(iter(batches))
    return values_of(target)[0].numel()
