"""A user's data as batches: `Batches` if it is labelled, and `InputBatches` to predict.

`cutting` decides whether tensors may be cut at all, and `loaders` looks into a `DataLoader`.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from bayesnn._torch import tree_map_only
from bayesnn.devices import narrowed_for
from bayesnn.errors import InputError
from bayesnn.huggingface.detect import num_virtual_tokens
from bayesnn.likelihoods import Likelihood
from bayesnn.likelihoods.targets import Target, Weighted, as_target, values_of
from bayesnn.predicting import loaders
from bayesnn.predicting.cutting import (
    DEFAULT_BATCH_SIZE,
    MAX_TRIAL_ROWS,
    BatchSize,
    num_rows,
    require_batch_size,
    rows_at_once,
)
from bayesnn.sampling.calls import (
    Inputs,
    as_inputs,
    cloned,
    common_length,
    device_of,
    dtype_of,
    from_arrays,
    has_tensors,
    is_argument_list,
    is_batch_object,
    is_encoder_decoder,
    logits_of,
    num_bytes,
    take,
    tensors_in,
    to_device,
)
from bayesnn.sampling.evaluating import same_random_state

# A pair of tensors or arrays, a dict of them, a graph, a Dataset or a loader of batches.
Data = Any
Batch = tuple[Inputs, Tensor]
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def split_batch(batch: Data) -> tuple[Inputs, Tensor | None]:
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


def plain_inputs(inputs: Inputs) -> Inputs:
    """Turn any mapping into a dict, as torch's tree functions cannot enter a tokenizer's output."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def is_in_memory(data: Data) -> bool:
    """Whether `data` is tensors that hold all the examples. A list of examples is a data set."""
    if isinstance(data, list):
        return not data or hasattr(type(values_of(data[-1])), "__array__")
    is_graph = is_batch_object(data) and not loaders.is_loader(data) and hasattr(data, "keys")
    return is_graph or isinstance(data, tuple | Mapping)


def batch_sizes(length: int, batch_size: int) -> list[int]:
    """Sizes that sum to `length`. A last batch of one row breaks BatchNorm, so it is merged."""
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

    Attributes:
        loader, dataset, tensors: the data, in exactly one of these three forms.
        is_whole: whether `tensors` make one batch, in their own order.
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
        self.loader: Data = None
        self.dataset: Data = None
        self.tensors: Data = None
        self.is_whole = False
        self._dtype, self._takes_weights = dtype, takes_weights
        self._check: Callable[[Target], None] | None = None
        if isinstance(data, list | tuple) and not data:
            raise InputError("the data holds no examples")
        if isinstance(data, IterableDataset):
            self.loader = DataLoader(data, batch_size)
        elif loaders.is_loader(data):
            if isinstance(data, Iterator):
                raise InputError("the data can be read only once; give a Dataset or a DataLoader")
            self.loader = data if shuffle else loaders.keeping_last_batch(data)
        elif is_in_memory(data):
            self.tensors = self._checked_and_moved(self._split(data))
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

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch(0, 0)

    def epoch(self, index: int, seed: int) -> Iterator[Batch]:
        """One pass, in an order that `seed` decides. Every rank must give the same seed."""
        for batch in self._raw_batches(index, seed):
            if self._check is not None:
                self._check(batch[1])
            yield to_device(batch, self.device)

    def guard_targets(self, check: Callable[[Target], None]) -> None:
        """Run `check` on every target: now on those in memory, and on others as they come."""
        if self.tensors is None:
            self._check = check
        else:
            check(self.tensors[1])

    def _raw_batches(self, index: int, seed: int) -> Iterable[Batch]:
        if self.loader is not None:
            sampler = loaders.sampler_of(self.loader)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(index)
            for owner in self.loader, sampler:
                if self.shuffle and getattr(owner, "generator", None) is not None:
                    owner.generator.manual_seed(seed)
            return map(self._split, self.loader)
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
            return map(self._split, DataLoader(self.dataset, batch_sampler=rows))
        order = order.to(values_of(self.tensors[1]).device)
        return (take(self.tensors, rows) for rows in order.split(self._sizes()))

    def _sizes(self) -> list[int]:
        """This rank's batch sizes."""
        size = self.num_examples or 0
        if self.is_whole:
            return [size]
        return batch_sizes(math.ceil(size / self.world_size), self.batch_size)

    def _rows_in(self, loader: Iterable[Data]) -> int:
        return sum(len(values_of(self._split(batch)[1])) for batch in loader)

    def _checked_and_moved(self, pair: Batch) -> Batch:
        """The tensors go to the device once, unless they would fill a quarter of its memory."""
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

    def _split(self, batch: Data) -> Batch:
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


def scoring_batches(
    model: nn.Module,
    likelihood: Likelihood,
    data: Data,
    batch_size: BatchSize,
    *,
    takes_weights: bool = False,
    reach: int = MAX_TRIAL_ROWS,
) -> Batches:
    """Batches with each example once. Tensors stay whole where a cut would change their scores."""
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


def aligned_after_prompt(
    model: nn.Module, likelihood: Likelihood, output: Any, target: Target
) -> tuple[Any, Target]:
    """The output and the target at one length, where a learnt prompt adds logits at the start."""
    if not (count := num_virtual_tokens(model)):
        return output, target
    logits, labels = logits_of(output), values_of(target)
    if logits.ndim < 3 or labels.ndim < 2 or logits.shape[1] != labels.shape[1] + count:
        return output, target
    if not getattr(likelihood, "next_token", False):
        return logits[:, count:], target
    # The last virtual token predicts the first label, as in transformers' own loss.
    labels = F.pad(labels, (count, 0), value=likelihood.ignore_index)  # type: ignore[arg-type]
    if not isinstance(target, Weighted):
        return logits, labels
    weight = target.weight
    return logits, Weighted(labels, F.pad(weight, (count, 0)) if weight.ndim > 1 else weight)


class InputBatches:
    """The batches of a model's inputs, in order and without targets, for `predict`'s arguments."""

    def __init__(
        self, model: nn.Module, inputs: Data, batch_size: BatchSize, has_targets: bool | None
    ) -> None:
        require_batch_size(batch_size)
        self.model, self.batch_size, self.has_targets = model, batch_size, has_targets
        if type(inputs) is TensorDataset:  # Its rows may be a time series, like a tensor's.
            inputs = self._without_target(list(inputs.tensors))
        elif isinstance(inputs, Dataset):
            size = DEFAULT_BATCH_SIZE if batch_size == "auto" or not batch_size else batch_size
            inputs = DataLoader(inputs, size)
        self.source = inputs

    def __iter__(self) -> Iterator[Inputs]:
        model, source = self.model, self.source
        if loaders.is_loader(source):
            if loaders.shuffles(source):
                raise InputError(
                    "the loader shuffles, so the predictions would be in an unknown order; give "
                    "loader.dataset, or a loader with shuffle=False"
                )
            batches = loaders.keeping_last_batch(source)
            return (as_inputs(model, self._without_target(batch)) for batch in batches)
        is_mapping = isinstance(source, Mapping)
        inputs = as_inputs(model, self._without_target(source) if is_mapping else source)
        # A lone vector may be one example without a batch dimension.
        is_vector = all(tensor.ndim == 1 for tensor in tensors_in(inputs))
        if is_vector or (size := rows_at_once(model, inputs, self.batch_size)) is None:
            return iter([inputs])
        return (take(inputs, rows) for rows in batch_slices(common_length(inputs) or 0, size))

    def require_row_per_example(self, batches: Sequence[Inputs], output: Tensor) -> None:
        """Check the joined `output` of a loader's first `batches`.

        It fails if the model puts time first, or reduces over its examples.
        """
        size = self.source.batch_size if isinstance(self.source, DataLoader) else None
        if size is None or len(batches) < 2:
            return
        if loaders.has_a_row_per_index(self.source):
            count = sum(common_length(batch) or size for batch in batches)
            has_row_each, has_lost_rows = len(output) == count, len(output) < count
        else:  # A collate_fn may drop examples, or lay their nodes or tokens end to end.
            has_row_each, has_lost_rows = math.ceil(len(output) / size) == len(batches), False
        if has_lost_rows or (not has_row_each and size in output.shape[1:-1]):
            raise InputError(
                f"{len(batches)} batches of {size} examples gave outputs that join to shape "
                f"{tuple(output.shape)}; make the model put out a row for each example, or predict "
                "each batch by itself with batch_size=None"
            )

    def _without_target(self, batch: Data) -> Inputs:
        """Unless `has_targets` says, the model's signature decides what is a target."""
        inputs, target = split_batch(batch)
        if target is None or self.has_targets or inputs is batch:
            return inputs
        if self.has_targets is False:
            return plain_inputs(batch)
        parameters = inspect.signature(self.model.forward).parameters
        if isinstance(batch, Mapping):
            (key,) = set(batch) - set(inputs)
            is_input = is_encoder_decoder(self.model) if key == "labels" else key in parameters
            return plain_inputs(batch) if is_input else inputs
        positional = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(positional) < len(batch) or not isinstance(batch[0], Tensor):
            return inputs
        last = positional[len(batch) - 1]
        if last.default is not last.empty:
            raise InputError(
                f"each item's last tensor could be a target or the model's {last.name!r}; pass "
                "has_targets=True or False"
            )
        return batch
