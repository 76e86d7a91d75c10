"""Cutting `data` into batches, and telling their inputs from their targets."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from bayesnn._torch import tree_map_only
from bayesnn.devices import narrowed_for
from bayesnn.errors import InputError
from bayesnn.likelihoods.targets import as_target
from bayesnn.likelihoods.weights import Weighted, values_of
from bayesnn.predicting import loaders
from bayesnn.predicting.cutting import num_rows
from bayesnn.sampling.calls import (
    cloned,
    common_length,
    from_arrays,
    has_tensors,
    is_argument_list,
    is_batch_object,
    num_bytes,
    take,
    tensors_in,
    to_device,
)

# A pair of tensors or arrays, a dict of them, a graph, a Dataset or a loader of batches.
Data = Any
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def split_batch(batch: Any) -> tuple[Any, Tensor | None]:
    """Split a batch into inputs and target: a sequence's last item, or one of `TARGET_KEYS`."""
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        inputs = {name: value for name, value in batch.items() if name != key}
        return inputs, None if key is None else batch[key]
    if not is_argument_list(batch):
        keys = TARGET_KEYS if is_batch_object(batch) else ()
        targets = (getattr(batch, key, None) for key in keys)
        return batch, next((target for target in targets if isinstance(target, Tensor)), None)
    if len(batch) == 1:
        return plain_inputs(batch[0]), None
    return plain_inputs(batch[0]) if len(batch) == 2 else tuple(batch[:-1]), batch[-1]


def plain_inputs(inputs: Any) -> Any:
    """Turn any mapping into a dict: torch's tree functions cannot enter a tokenizer's own kind."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def is_in_memory(data: Data) -> bool:
    """Whether `data` is whole tensors. A list of examples is a data set."""
    if isinstance(data, list):
        return not data or hasattr(type(values_of(data[-1])), "__array__")
    is_graph = is_batch_object(data) and not loaders.is_loader(data) and hasattr(data, "keys")
    return is_graph or isinstance(data, tuple | Mapping)


def batch_sizes(length: int, batch_size: int) -> list[int]:
    """How `length` rows are cut. A lone last one, which breaks BatchNorm, is merged."""
    full, rest = divmod(length, batch_size)
    if full and rest == 1:
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + ([rest] if rest else [])


def batch_slices(length: int, batch_size: int) -> Iterator[slice]:
    ends = itertools.accumulate(batch_sizes(length, batch_size), initial=0)
    return itertools.starmap(slice, itertools.pairwise(ends))


class Batches:
    """The `(inputs, target)` batches of labelled data, on a device.

    With several ranks, each gets an equal share of a tensor pair or a `Dataset`. A loader is used
    as it is, with its own batch size and sampler, but it drops its last batch only in training.
    """

    def __init__(
        self,
        data: Data,
        batch_size: int,
        device: torch.device,
        *,
        dtype: torch.dtype = torch.float32,
        shuffle: bool = False,
        rank: int = 0,
        world_size: int = 1,
        takes_weights: bool = False,
    ) -> None:
        self.batch_size, self.device, self.shuffle = batch_size, device, shuffle
        self.rank, self.world_size = rank, world_size
        self.loader: Any = None
        self.dataset: Any = None
        self.tensors: Any = None
        # Whether `tensors` make one batch, in their own order.
        self.is_whole = False
        self._dtype, self._takes_weights = dtype, takes_weights
        self._check: Callable[[Any], None] | None = None
        if isinstance(data, list | tuple) and not data:
            raise InputError("the data holds no examples")
        if isinstance(data, IterableDataset):
            self.loader = DataLoader(data, batch_size)
        elif loaders.is_loader(data):
            if isinstance(data, Iterator):
                raise InputError("the data can be read only once; give a Dataset or a DataLoader")
            self.loader = data if shuffle else loaders.keeping_last_batch(data)
        elif is_in_memory(data):
            self.tensors = self._resident(self._labelled(data))
            self.is_whole = num_rows(self.tensors[0]) is None
        elif isinstance(data, Dataset) or (isinstance(data, Sized) and not hasattr(data, "dtype")):
            self.dataset = data
        else:
            raise InputError(
                "data must be an (x, y) pair of tensors, a Dataset or a DataLoader, "
                f"got {type(data).__name__}"
            )
        source = values_of(self.tensors[1]) if self.tensors else getattr(data, "dataset", data)
        if isinstance(source, Sized) and not len(source):
            raise InputError("the data holds no examples")

    @functools.cached_property
    def num_examples(self) -> int | None:
        """The size of the whole data set, over all ranks. A stream may not know it."""
        if self.tensors is not None:
            return len(values_of(self.tensors[1]))
        loader = self.loader
        source = self.dataset if loader is None else getattr(loader, "dataset", loader)
        if not isinstance(source, Sized):
            return None
        if loader is None:
            return len(source)
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            whole = loaders.keeping_last_batch(loader) if loaders.shuffles(loader) else loader
            return self._rows_in(whole) * self.world_size
        size = loaders.num_examples_sampled(loader, is_shared=self.world_size > 1)
        if loaders.has_a_row_per_index(loader) or isinstance(source, IterableDataset):
            return size
        whole = loaders.keeping_last_batch(loader)
        return round(size * self._rows_in(whole) / max(sum(map(len, whole.batch_sampler)), 1))

    def count(self, num_examples: int) -> int:
        """How many batches a pass takes on this rank."""
        if self.loader is None:
            return len(self._sizes())
        if isinstance(getattr(self.loader, "dataset", self.loader), Sized):
            return len(self.loader)
        batch_size = getattr(self.loader, "batch_size", self.batch_size)
        return math.ceil(num_examples / self.world_size / (batch_size or 1))

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        return self.epoch(0, 0)

    def epoch(self, index: int, seed: int) -> Iterator[tuple[Any, Tensor]]:
        """One pass, in an order that `seed` decides. Every rank must give the same seed."""
        for batch in self._raw_batches(index, seed):
            if self._check is not None:
                self._check(batch[1])
            yield to_device(batch, self.device)

    def guard_targets(self, check: Callable[[Any], None]) -> None:
        """Run `check` on every target: now on those in memory, and on others as they come."""
        if self.tensors is None:
            self._check = check
        else:
            check(self.tensors[1])

    def _raw_batches(self, index: int, seed: int) -> Iterable[Any]:
        if self.loader is not None:
            sampler = loaders.sampler_of(self.loader)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(index)
            for owner in self.loader, sampler:
                if self.shuffle and getattr(owner, "generator", None) is not None:
                    owner.generator.manual_seed(seed)
            return map(self._labelled, self.loader)
        if self.is_whole:
            return [cloned(self.tensors)]
        size = self.num_examples or 0
        generator = torch.Generator().manual_seed(seed)
        with torch.device("cpu"):
            order = (
                torch.randperm(size, generator=generator) if self.shuffle else torch.arange(size)
            )
            # Ranks must take equally many steps, so a few examples may be repeated.
            order = order[torch.arange(sum(self._sizes()) * self.world_size) % size]
        order = order[self.rank :: self.world_size]
        if self.tensors is None:
            rows = [chunk.tolist() for chunk in order.split(self._sizes())]
            return map(self._labelled, DataLoader(self.dataset, batch_sampler=rows))
        order = order.to(values_of(self.tensors[1]).device)
        return (take(self.tensors, rows) for rows in order.split(self._sizes()))

    def _sizes(self) -> list[int]:
        """This rank's batch sizes."""
        size = self.num_examples or 0
        if self.is_whole:
            return [size]
        return batch_sizes(math.ceil(size / self.world_size), self.batch_size)

    def _rows_in(self, loader: Any) -> int:
        return sum(len(values_of(self._labelled(batch)[1])) for batch in loader)

    def _resident(self, pair: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
        inputs, target = pair[0], values_of(pair[1])
        if (
            not has_tensors(inputs)
            or common_length(pair[1]) is None
            or num_rows(inputs) not in (None, len(target))
        ):
            shapes = [tuple(tensor.shape) for tensor in tensors_in(pair)]
            raise InputError(
                f"inputs and targets must be tensors with one row per example, got shapes "
                f"{shapes}; if the examples lie along another dimension, give a DataLoader"
            )
        device = self.device
        if device.type == "cuda" and num_bytes(pair) >= torch.cuda.mem_get_info(device)[0] / 4:
            device = torch.device("cpu")
        if num_rows(inputs) is None:
            return to_device(pair, device)
        return tree_map_only(Tensor, lambda t: narrowed_for(device, t).to(device), pair)

    def _labelled(self, batch: Any) -> tuple[Any, Tensor]:
        inputs, target = (from_arrays(part, self._dtype) for part in split_batch(batch))
        if isinstance(target, Weighted):
            if not self._takes_weights:
                raise InputError("only training takes Weighted targets; give plain ones here")
            target = Weighted(
                *(as_target(part, torch.empty(0, dtype=self._dtype)) for part in target)
            )
        elif not isinstance(target, Tensor):
            raise InputError(
                "the data has no target tensor; give (x, y) tensors or arrays, or a dict or a "
                f"graph with the target under one of {', '.join(TARGET_KEYS)}"
            )
        return inputs, target
