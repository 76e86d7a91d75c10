"""Cutting `data` into batches, and telling their inputs from their targets."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler

from bayesnn._torch import tree_map_only
from bayesnn.errors import InputError
from bayesnn.sampling.calls import common_length, take, tensors_in, to_device

# A pair of tensors, a dict of tensors, a Dataset or a DataLoader.
Data = Any
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def split_batch(batch: Any) -> tuple[Any, Tensor | None]:
    """Split a batch into inputs and target: a sequence's last item, or a dict's `TARGET_KEYS`."""
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, batch.get(key)
    if not isinstance(batch, tuple | list):
        return batch, None
    if len(batch) == 1:
        return plain_inputs(batch[0]), None
    return plain_inputs(batch[0]) if len(batch) == 2 else tuple(batch[:-1]), batch[-1]


def plain_inputs(inputs: Any) -> Any:
    """Turn any mapping into a dict: torch's tree functions cannot enter a tokenizer's own kind."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def is_in_memory(data: Data) -> bool:
    """Whether `data` is whole tensors. A list of examples is a data set."""
    is_list_of_tensors = isinstance(data, list) and (not data or isinstance(data[-1], Tensor))
    return is_list_of_tensors or isinstance(data, tuple | Mapping)


class Batches:
    """The `(inputs, target)` batches of labelled data, on a device.

    With several ranks, each gets an equal share of a tensor pair or a `Dataset`. A `DataLoader` is
    used as it is, with its own batch size and sampler.
    """

    def __init__(
        self,
        data: Data,
        batch_size: int,
        device: torch.device,
        *,
        shuffle: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.batch_size, self.device, self.shuffle = batch_size, device, shuffle
        self.rank, self.world_size = rank, world_size
        self.loader: Any = (
            DataLoader(data, batch_size) if isinstance(data, IterableDataset) else None
        )
        self.dataset: Any = None
        self.tensors: Any = None
        self._check: Callable[[Tensor], None] | None = None
        if isinstance(data, DataLoader):
            self.loader = data
        elif is_in_memory(data):
            self.tensors = self._resident(_labelled(data))
        elif isinstance(data, Dataset) or (isinstance(data, Sized) and not hasattr(data, "dtype")):
            self.dataset = data
        else:
            raise InputError(
                "data must be an (x, y) pair of tensors, a Dataset or a DataLoader, "
                f"got {type(data).__name__}"
            )
        if self.num_examples == 0:
            raise InputError("the data holds no examples")

    @property
    def num_examples(self) -> int | None:
        """The size of the whole data set, over all ranks. A stream may not know it."""
        if self.tensors is not None:
            return len(self.tensors[1])
        source = self.dataset
        if self.loader is not None:
            sampler = getattr(self.loader.batch_sampler, "sampler", self.loader.sampler)
            is_subset = isinstance(sampler, SubsetRandomSampler | list | range)
            source = sampler if is_subset else self.loader.dataset
        return len(source) if isinstance(source, Sized) else None

    def count(self, num_examples: int) -> int:
        """How many batches a pass takes on this rank."""
        if self.loader is None:
            return len(self._sizes())
        if isinstance(self.loader.dataset, Sized):
            return len(self.loader)
        return math.ceil(num_examples / self.world_size / (self.loader.batch_size or 1))

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        return self.epoch(0, 0)

    def epoch(self, index: int, seed: int) -> Iterator[tuple[Any, Tensor]]:
        """One pass, in an order that `seed` decides. Every rank must give the same seed."""
        for batch in self._raw_batches(index, seed):
            if self._check is not None and batch[1].is_cpu:
                self._check(batch[1])
            yield to_device(batch, self.device)

    def guard_targets(self, check: Callable[[Tensor], None]) -> None:
        """Run `check` on every target, at a moment when no step has to wait for it."""
        if self.tensors is None:
            self._check = check
        else:
            check(self.tensors[1])

    def _raw_batches(self, index: int, seed: int) -> Iterable[Any]:
        if self.loader is not None:
            sampler = getattr(self.loader.batch_sampler, "sampler", self.loader.sampler)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(index)
            for owner in self.loader, sampler:
                if self.shuffle and getattr(owner, "generator", None) is not None:
                    owner.generator.manual_seed(seed)
            return map(_labelled, self.loader)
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
            return map(_labelled, DataLoader(self.dataset, batch_sampler=rows))
        order = order.to(self.tensors[1].device)
        return (take(self.tensors, rows) for rows in order.split(self._sizes()))

    def _sizes(self) -> list[int]:
        """This rank's batch sizes. A lone last example, which breaks BatchNorm, is merged."""
        full, rest = divmod(math.ceil((self.num_examples or 0) / self.world_size), self.batch_size)
        if full and rest == 1:
            return [self.batch_size] * (full - 1) + [self.batch_size + 1]
        return [self.batch_size] * full + ([rest] if rest else [])

    def _resident(self, pair: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
        if not tensors_in(pair[0]) or common_length(pair) is None:
            shapes = [tuple(tensor.shape) for tensor in tensors_in(pair)]
            raise InputError(
                "inputs and targets must be tensors with one row per example, "
                f"got tensors of shapes {shapes}"
            )
        size = sum(tensor.nbytes for tensor in tensors_in(pair))
        fits = self.device.type != "cuda" or size < torch.cuda.mem_get_info(self.device)[0] / 4
        return tree_map_only(Tensor, lambda t: t.to(self.device if fits else "cpu"), pair)


def _labelled(batch: Any) -> tuple[Any, Tensor]:
    inputs, target = split_batch(batch)
    if not isinstance(target, Tensor):
        raise InputError(
            "the data has no target tensor; give (x, y) tensors, or a dict with the target under "
            f"one of {', '.join(TARGET_KEYS)}"
        )
    return inputs, target
