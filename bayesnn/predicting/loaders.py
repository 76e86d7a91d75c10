"""What a user's own loader really gives: which examples, and how many."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from bayesnn.sampling.calls import is_batch_object
from bayesnn.sampling.evaluating import seeded_generators

# A DataLoader, or any other iterable of batches.
Loader = Any


def is_loader(data: object) -> bool:
    """Whether `data` gives batches when iterated. Anything that can be indexed gives examples."""
    if isinstance(data, DataLoader):
        return True
    is_indexed = isinstance(data, Dataset | Mapping) or hasattr(data, "__getitem__")
    return isinstance(data, Iterable) and not is_indexed and not is_batch_object(data)


def sampler_of(loader: Loader) -> Any:
    """The loader's sampler of single examples, if it has one."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))


def shuffles(loader: Loader) -> bool:
    """Whether the loader's order is random."""
    sampler = sampler_of(loader)
    sampler = getattr(sampler, "sampler", None) if isinstance(sampler, BatchSampler) else sampler
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
        return True
    if not isinstance(loader, DataLoader) or type(sampler) is SequentialSampler:
        return False
    # Any other sampler is random if two passes differ.
    is_batched = loader.batch_sampler is not None
    source = loader.batch_sampler if is_batched else loader.sampler
    with seeded_generators(None, None):
        return _one_pass(source, is_batched) != _one_pass(source, is_batched)


def keeping_last_batch(loader: Loader) -> Loader:
    """The loader without `drop_last`, which suits training but would lose rows from a result."""
    drops_last = getattr(_batch_sampler_of(loader), "drop_last", False)
    return _with_new_batch_sampler(loader) if drops_last else loader


def without_resampling(loader: Loader) -> Loader:
    """The loader with each example once, if its sampler would repeat some and leave others out."""
    sampler = getattr(_batch_sampler_of(loader), "sampler", None)
    if isinstance(sampler, WeightedRandomSampler):
        return _with_new_batch_sampler(loader, sampler=sampler.weights.nonzero().flatten().tolist())
    if isinstance(sampler, RandomSampler):
        size = len(sampler.data_source)
        if sampler.replacement or len(sampler) != size:
            return _with_new_batch_sampler(loader, sampler=range(size))
    return loader


def with_collate_fn(loader: DataLoader, collate_fn: Callable[[Any], Any]) -> DataLoader:
    copied = copy.copy(loader)
    # Persistent workers belong to the original.
    vars(copied).update(collate_fn=collate_fn, _iterator=None)
    return copied


def _batch_sampler_of(loader: Loader) -> BatchSampler | None:
    """A DataLoader's `BatchSampler`, which is its `sampler` if the data set cuts whole batches."""
    samplers = (loader.batch_sampler, loader.sampler) if isinstance(loader, DataLoader) else ()
    return next((sampler for sampler in samplers if isinstance(sampler, BatchSampler)), None)


def _with_new_batch_sampler(loader: DataLoader, **changes: object) -> DataLoader:
    """A copy of the loader, whose batch sampler has these attributes and drops no batch."""
    copied, batch_sampler = copy.copy(loader), copy.copy(_batch_sampler_of(loader))
    vars(batch_sampler).update(changes, drop_last=False)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    # A DataLoader refuses assignment to these, and persistent workers belong to the original.
    vars(copied).update({name: batch_sampler}, drop_last=False, persistent_workers=False)
    return copied


def has_a_row_per_index(loader: Loader) -> bool:
    """Whether the sampler decides a batch's size. A `collate_fn` may drop rows, or add some."""
    return isinstance(loader, DataLoader) and loader.collate_fn is default_collate


def num_examples_sampled(loader: DataLoader, is_shared: bool) -> int:
    """How many examples the loader samples from. `is_shared` says that other ranks take a part."""
    size, sampler = len(loader.dataset), sampler_of(loader)  # type: ignore[arg-type]
    if isinstance(loader.dataset, IterableDataset):
        return size
    if isinstance(sampler, WeightedRandomSampler):
        return int(sampler.weights.count_nonzero())
    is_plain = type(loader.batch_sampler) is BatchSampler
    if is_plain and type(sampler) is RandomSampler:
        return len(sampler.data_source)
    if is_plain and type(sampler) is SequentialSampler and not loader.batch_sampler.drop_last:  # type: ignore[union-attr]
        return len(sampler)
    if is_shared and not isinstance(sampler, SubsetRandomSampler | list | range):
        return size
    # If two passes take the same examples, only those count. Otherwise any may be drawn.
    for source in loader.batch_sampler, sampler:
        first, second = (_one_pass(source, source is not sampler) for _ in range(2))
        if first is not None and sorted(first) == sorted(second or ()):
            return min(len(first), size)
    return size


def _one_pass(source: Any, gives_batches: bool) -> list[int] | None:
    try:
        # A copy, because some samplers count their passes.
        items: Any = itertools.islice(copy.copy(source), len(source))
        return list(map(operator.index, itertools.chain(*items) if gives_batches else items))
    except TypeError:  # It has no length, or its keys are not numbers.
        return None
