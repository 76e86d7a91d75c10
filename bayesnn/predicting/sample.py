"""A random sample of a user's labelled data, which can be read again and again."""

import copy
import math
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from bayesnn._torch import tree_map_only
from bayesnn.errors import InputError
from bayesnn.likelihoods import CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.targets import Target, Weighted, values_of
from bayesnn.predicting import loaders
from bayesnn.predicting.batches import Batch, Batches, Data, scoring_batches
from bayesnn.sampling.calls import Inputs, call_model, cloned, device_of, dtype_of, num_bytes
from bayesnn.sampling.evaluating import evaluating, same_random_state, seeded_generators

# A batch has at most this many rows, and this many bytes of inputs: 13 photos of 224 × 224.
_BATCH_SIZE, _BATCH_BYTES = 128, 2**23
_OUTPUT_BYTES = 2**25  # And this many of outputs, which for a text are far larger than its inputs.
_PREVIEW_ROWS, _PREVIEW_BYTES = 4096, 2**23
_GOLDEN = (math.sqrt(5) - 1) / 2


class Sample:
    """Batches on the model's device, with about `max_rows` rows in all.

    The data may be sorted by class, so tensors and data sets are shuffled, and so is the order of a
    `DataLoader`'s batches. Any other loader is read through, and gives evenly spaced batches.
    """

    def __init__(
        self, model: nn.Module, data: Data, max_rows: int, likelihood: Likelihood | None = None
    ) -> None:
        size, self._max_rows = _BATCH_SIZE, max_rows
        probe = Batches(data, 2, device_of(model), dtype=dtype_of(model), takes_weights=True)
        if probe.loader is None:
            inputs, target = next(iter(probe))
            labels, times = values_of(target), _BATCH_BYTES / max(num_bytes(inputs), 1)
            if labels.numel() > len(labels) and not probe.is_whole:
                times = min(times, _OUTPUT_BYTES / _output_bytes(model, inputs))
            size = int(min(max(times * len(labels), 2), size))
        likelihood = likelihood or CategoricalLikelihood()
        data = data if probe.tensors is None else probe.tensors
        self._batches = scoring_batches(model, likelihood, data, size, takes_weights=True, reach=0)
        self._batches.shuffle = self._is_random = probe.loader is None
        self.num_examples = self._batches.num_examples
        if (shuffled := _with_batches_shuffled(self._batches.loader)) is not None:
            self._batches.loader, self._is_random = shuffled, True

    def __iter__(self) -> Iterator[Batch]:
        batches, rows = self._batches, 0
        share = 1.0 if self._is_random else self._max_rows / (self.num_examples or 1)
        for index, batch in enumerate(batches):
            if math.ceil((index + 1) * min(share, 1)) > math.ceil(index * min(share, 1)):
                yield batch
                rows += len(values_of(batch[1]))
            if rows >= self._max_rows:
                return

    @property
    def inputs(self) -> Iterable[Inputs]:
        """The same batches without their targets."""
        return _Inputs(self)


class Preview(NamedTuple):
    """A sample of the data, to choose settings by.

    Attributes:
        batches: as many as fit in a few megabytes, on the model's device.
        targets: those of the whole sample, on the CPU.
    """

    batches: list[Batch]
    targets: Target

    @classmethod
    def of(cls, model: nn.Module, data: Data) -> "Preview":
        batches: list[Batch] = []
        targets, size = [], 0
        for inputs, target in Sample(model, data, _PREVIEW_ROWS):
            # BatchNorm fails on a loader's last batch of one row.
            is_leftover = batches and len(values_of(target)) == 1 < len(values_of(batches[0][1]))
            if size < _PREVIEW_BYTES and not is_leftover:
                batches.append((inputs, target))
            size += num_bytes((inputs, target))
            targets.append(tree_map_only(Tensor, Tensor.cpu, target))
            if len(targets) * num_bytes(target) > _PREVIEW_BYTES:
                break
        if not batches:
            raise InputError("the data gave no batch; check its batch_size and drop_last")
        # Padded sequences differ in length.
        shape = values_of(targets[0]).shape[1:]
        alike = [target for target in targets if values_of(target).shape[1:] == shape]
        if isinstance(alike[0], Weighted):
            return cls(batches, Weighted(*map(torch.cat, zip(*alike, strict=True))))
        return cls(batches, torch.cat(alike))


def _output_bytes(model: nn.Module, inputs: Inputs) -> int:
    # A model that fails on so few rows is left to fail, or not, on a whole batch.
    with evaluating(model), same_random_state(model), suppress(Exception):
        return max(call_model(model, cloned(inputs)).nbytes, 1)
    return 1


def _with_batches_shuffled(loader: object) -> DataLoader | None:
    """A copy whose first batches are a sample, so that the others need not be loaded."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return None
    if not isinstance(loader.batch_sampler, Sized) or not isinstance(
        loaders.sampler_of(loader), Sized
    ):
        return None  # It may have no end.
    with seeded_generators(0, None):
        order = [list(batch) for batch in loader.batch_sampler]
    # By the golden ratio, so that however many are read, they are evenly spread.
    order = [order[i] for i in sorted(range(len(order)), key=lambda i: i * _GOLDEN % 1)]
    shuffled = copy.copy(loader)
    # A DataLoader refuses assignment to these, and persistent workers belong to the original.
    vars(shuffled).update(batch_sampler=order, persistent_workers=False)
    return shuffled


class _Inputs:
    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Inputs]:
        return (inputs for inputs, _ in self._batches)
