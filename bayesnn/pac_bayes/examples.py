"""Reading certification data in batches, with no example changed by the others in its batch."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.predicting import loaders
from bayesnn.predicting.batches import Batch, Batches, Data
from bayesnn.predicting.cutting import DEFAULT_BATCH_SIZE, num_rows
from bayesnn.sampling.calls import Inputs, device_of, dtype_of, tensors_in
from bayesnn.sampling.evaluating import same_random_state


def examples(model: nn.Module, data: Data) -> Iterator[Batch]:
    """Batches with a row for each example, on the model's device."""
    is_collated = isinstance(data, DataLoader) and not loaders.has_a_row_per_index(data)
    if is_collated:  # Padding to the longest of a batch would make copies differ.
        data = DataLoader(
            data.dataset, sampler=loaders.sampler_of(data), collate_fn=data.collate_fn
        )
    batches = iter(Batches(data, DEFAULT_BATCH_SIZE, device_of(model), dtype=dtype_of(model)))
    checked = _checked(model, batches)
    return _joined_by_shape(checked) if is_collated else checked


def shapes_of(inputs: Inputs) -> tuple[torch.Size, ...]:
    """The shape of one example in each tensor."""
    return tuple(tensor.shape[1:] for tensor in tensors_in(inputs))


def _checked(model: nn.Module, batches: Iterator[Batch]) -> Iterator[Batch]:
    while True:
        # A data set that seeds torch would otherwise give every batch the same draws.
        with same_random_state(model):
            batch = next(batches, None)
        if batch is None:
            return
        if num_rows(batch[0]) != len(batch[1]):
            raise InputError(
                "cannot certify: each example needs its own draw, so the inputs must be dense "
                "tensors with a row per example, and not a graph or a packed sequence"
            )
        yield batch


def _joined_by_shape(singles: Iterator[Batch]) -> Iterator[Batch]:
    """Gather batches of one example into larger ones, in which all examples have one shape."""
    waiting: defaultdict[tuple[torch.Size, ...], list[Batch]] = defaultdict(list)
    for single in singles:
        if len(single[1]) > 1:
            raise InputError(
                "cannot certify: the collate_fn makes several rows of one example, and they are "
                "not independent; let it make one"
            )
        shapes = shapes_of(single)
        waiting[shapes].append(single)
        if len(waiting[shapes]) == DEFAULT_BATCH_SIZE:
            yield _joined(waiting.pop(shapes))
    yield from map(_joined, waiting.values())


def _joined(batches: list[Batch]) -> Batch:
    columns = iter(zip(*map(tensors_in, batches), strict=True))
    return _torch.tree_map_only(Tensor, lambda _: torch.cat(next(columns)), batches[0])
