"""What `fit` does with its data: it holds out some, and rescales the targets."""

import dataclasses
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from bayesnn.errors import InputError
from bayesnn.likelihoods.targets import Target, Weighted, values_of
from bayesnn.predicting.batches import Batch, Batches, Data, split_batch
from bayesnn.predicting.cutting import can_shuffle
from bayesnn.predicting.loaders import with_collate_fn
from bayesnn.predicting.scored_rows import MIN_VAL_ROWS
from bayesnn.sampling.calls import from_arrays, take

# It holds out a tenth. Of little data it takes up to a fifth, to reach enough rows.
_HELD_OUT_SHARE, _MAX_SHARE, _ENOUGH_ROWS, _MAX_ROWS = 0.1, 0.2, 200, 5000


def without_sampling_weights(data: Data) -> Data:
    """A loader that favours some rows shifts the classes' rates, which no temperature undoes."""
    if type(data) is not DataLoader or type(data.sampler) is not WeightedRandomSampler:
        return data
    rows = data.sampler.weights.nonzero().flatten().tolist()
    return _like(data, rows, RandomSampler(rows), data.drop_last)


def hold_out(model: nn.Module, data: Batches, has_classes: bool, seed: int) -> tuple[Data, Data]:
    """The training and the validation data, in the form that `data` has."""
    if data.tensors is not None:
        inputs, target = data.tensors
        if data.is_whole or not can_shuffle(model, inputs, data.batch_size):
            raise _needs_val_data("this data's rows depend on each other")
        labels = _labels_in(target) if has_classes else None
        train, val = split_rows(len(values_of(target)), labels, seed)
        return take(data.tensors, train), take(data.tensors, val)

    loader = DataLoader(data.dataset, data.batch_size) if data.loader is None else data.loader
    rows = _rows_of(loader)
    labels = _labels_of(_like(loader, rows, SequentialSampler(rows)), data) if has_classes else None
    train_rows, val_rows = (
        [rows[index] for index in part.tolist()] for part in split_rows(len(rows), labels, seed)
    )
    if data.loader is None:
        return Subset(data.dataset, train_rows), Subset(data.dataset, val_rows)
    return (
        _like(loader, train_rows, RandomSampler(train_rows), loader.drop_last),
        _like(loader, val_rows, SequentialSampler(val_rows)),
    )


def split_rows(num_rows: int, labels: Tensor | None, seed: int) -> tuple[Tensor, Tensor]:
    """The training rows in their order, and the validation rows in a random one.

    Each class gives its share of the validation rows, to within a row, but never its last one.
    """
    if num_rows < 2 * MIN_VAL_ROWS:
        raise _needs_val_data(f"{num_rows} examples are too few")
    count = max(_HELD_OUT_SHARE * num_rows, min(_ENOUGH_ROWS, _MAX_SHARE * num_rows))
    count = min(max(round(count), MIN_VAL_ROWS), _MAX_ROWS)
    with torch.device("cpu"):
        order = torch.randperm(num_rows, generator=torch.Generator().manual_seed(seed))
        candidates = order
        if labels is not None and len(labels) == num_rows:
            classes, by_class = labels[order].sort(stable=True)
            # The first row of each class stays.
            candidates = order[by_class][1:][classes[1:] == classes[:-1]]
        if len(candidates) < MIN_VAL_ROWS:
            raise _needs_val_data("most classes have only one example")
        count = min(count, len(candidates))
        evenly_spaced = (2 * torch.arange(count) + 1) * len(candidates) // (2 * count)
        is_held_out = torch.zeros(num_rows, dtype=torch.bool)
        is_held_out[candidates[evenly_spaced]] = True
        return (~is_held_out).nonzero().flatten(), order[is_held_out[order]]


def _needs_val_data(cause: str) -> InputError:
    return InputError(f"no validation rows can be held out, because {cause}; pass val_data=")


def _labels_in(target: Target) -> Tensor | None:
    """A class for each example, if it has just one."""
    values = values_of(target).cpu()
    values = values.reshape(len(values), -1)
    if values.shape[1] == 1:
        return values[:, 0].float().nan_to_num(-1).round().long()
    is_one_hot = bool(((values != 0).sum(1) == 1).all())
    return values.float().argmax(1) if is_one_hot else None


def _labels_of(loader: DataLoader, like: Batches) -> Tensor | None:
    parts = []
    for _, target in Batches(loader, like.batch_size, torch.device("cpu"), takes_weights=True):
        if (labels := _labels_in(target)) is None:
            return None
        parts.append(labels)
    return torch.cat(parts)


def _rows_of(loader: Any) -> list[int]:
    """The rows of its data set that a loader takes, if a loader of fewer can be made."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        raise _needs_val_data("the data is a stream, or a loader of another kind than torch's")
    sampler, batch_sampler = loader.sampler, loader.batch_sampler
    if batch_sampler is None or (type(batch_sampler) is BatchSampler and loader.batch_size):
        if type(sampler) is SubsetRandomSampler:
            return sorted({int(row) for row in sampler.indices})
        if type(sampler) in (SequentialSampler, RandomSampler):
            return list(range(len(sampler.data_source)))  # type: ignore[attr-defined]
    raise _needs_val_data("the loader has a sampler of its own")


def _like(loader: DataLoader, rows: list[int], sampler: Any, drop_last: bool = False) -> DataLoader:
    """A loader of these rows. BatchNorm fails on one row, so a shuffled pass drops such a batch."""
    names = "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"
    names += "multiprocessing_context", "prefetch_factor", "persistent_workers"  # type: ignore[assignment]
    size = loader.batch_size
    if size and not isinstance(sampler, SequentialSampler):
        drop_last = len(sampler) > size and (drop_last or len(sampler) % size == 1)
    options = {name: getattr(loader, name) for name in names}
    return DataLoader(
        Subset(loader.dataset, rows), size, sampler=sampler, drop_last=drop_last, **options
    )


def with_targets(data: Batches, change: Callable[[Tensor], Tensor]) -> Data:
    """The same data, with `change` applied to the targets as they are read."""
    changed = _ChangedTarget(change)
    if data.tensors is not None:
        return changed(data.tensors)
    if data.dataset is not None:
        return _ChangedDataset(data.dataset, changed)
    if not isinstance(data.loader, DataLoader):
        kind = _SizedChangedLoader if isinstance(data.loader, Sized) else _ChangedLoader
        return kind(data.loader, changed)
    return with_collate_fn(data.loader, _ChangedTarget(change, data.loader.collate_fn))


@dataclasses.dataclass(frozen=True)
class _ChangedTarget:
    """A function of a batch or an example, that a loader's workers can unpickle."""

    change: Callable[[Tensor], Tensor]
    collate: Callable[[Any], Any] | None = None

    def __call__(self, batch: Data) -> Batch:
        inputs, target = split_batch(self.collate(batch) if self.collate else batch)
        values = torch.as_tensor(from_arrays(values_of(target), torch.float64))  # type: ignore[arg-type]
        values = self.change(values.cpu()).reshape(values.shape).to(values.device)
        return inputs, target._replace(target=values) if isinstance(target, Weighted) else values  # type: ignore[return-value]


class _ChangedDataset(Dataset):
    def __init__(self, dataset: Data, changed: _ChangedTarget) -> None:
        self.examples, self.changed = dataset, changed

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Batch:
        return self.changed(self.examples[index])


class _ChangedLoader:
    def __init__(self, loader: Data, changed: _ChangedTarget) -> None:
        self.loader, self.changed = loader, changed

    def __iter__(self) -> Iterator[Batch]:
        return map(self.changed, self.loader)


class _SizedChangedLoader(_ChangedLoader):
    def __len__(self) -> int:
        return len(self.loader)
