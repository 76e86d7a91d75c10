"""Whether a model's inputs may be cut into batches along their first dimension.

Shapes cannot tell, because a graph's nodes and a series' time steps look just like examples. So
inputs run whole if they fit in memory. Before any cut, a trial runs the model on some of the rows,
under one draw, and leaves the model and the random generators as they were.
"""

import re
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bayesnn import _torch
from bayesnn.errors import InputError, require_count
from bayesnn.sampling.calls import (
    Inputs,
    call_model,
    cloned,
    common_length,
    device_of,
    is_batch_object,
    num_bytes,
    take,
    tensors_in,
    to_device,
)
from bayesnn.sampling.draws import free_posteriors, turns_of
from bayesnn.sampling.evaluating import evaluating, same_random_state, uncompiled
from bayesnn.sampling.memory import estimate_activations, free_bytes
from bayesnn.sampling.modes import held_noise, holding
from bayesnn.sampling.one_draw import OneDrawPerCall
from bayesnn.sampling.state import has_own_code

BatchSize = int | Literal["auto"] | None
DEFAULT_BATCH_SIZE = 512

# Inputs within both limits are a few ordinary batches, which need no measurement.
_SMALL_ROWS, _SMALL_BYTES = 8 * DEFAULT_BATCH_SIZE, 2**20
# Other inputs fit if no activation exceeds this size, or this share of a GPU's free memory.
_MAX_ACTIVATION_BYTES, _SHARE_OF_FREE_MEMORY = 2**28, 1 / 16
# Larger tensors come from the system as fresh pages, which makes a CNN on a CPU twice as slow.
_MAX_FAST_BYTES = 2**25
# The operators of torch's standard layers, besides pointwise ones. Each mixes all rows or none.
_PLAIN_OPERATORS = re.compile(
    r"(add)?mm|linear|convolution|\w+_pool\dd\w*|upsample_\w+|\w+_norm\w*|_?(unsafe_)?view|mean"
    r"|_(log_)?softmax|_to_copy|cat|detach|embedding|(\w*elu|silu|hard\w+)_?"
)
# A prime, so that an activation's size is a multiple of it and a weight's seldom is.
_MEASURED_ROWS = 13
# The longest trial covers a year of hourly rows, and a rows × rows matrix still fits in memory.
_MIN_TRIAL_ROWS, MAX_TRIAL_ROWS = 6, 10_000
# A larger logit that is the same in two outputs is taken for a mask.
_LARGEST_UNMASKED = 100
# Larger inputs run whole only on request, as the activations may not fit in memory.
_MAX_WHOLE_BYTES = 2**26
# Relative tolerances. Another batch size may select another algorithm, which rounds differently.
_ACROSS_SHAPES, _REORDERED, _SAME_SHAPE = 0.02, 1e-3, 1e-5
_MIXING_LAYERS = nn.RNNBase, nn.MultiheadAttention


def num_rows(inputs: Inputs) -> int | None:
    """How many rows `inputs` has, or None if it has per-row data that is not a tensor."""
    length = common_length(inputs)

    def is_uncut(node: object) -> bool:
        if isinstance(node, PackedSequence) or is_batch_object(node):
            return True
        if isinstance(node, Tensor | str) or not isinstance(node, Sized):
            return False
        has_tensors = any(isinstance(leaf, Tensor) for leaf in _torch.tree_leaves(node))
        return not has_tensors and getattr(node, "ndim", 1) > 0 and len(node) == length

    return None if any(map(is_uncut, _torch.tree_leaves(inputs, is_uncut))) else length


def require_batch_size(batch_size: BatchSize) -> None:
    if batch_size is not None and not (isinstance(batch_size, str) and batch_size == "auto"):
        require_count("batch_size", batch_size)


def rows_at_once(
    model: nn.Module, inputs: Inputs, batch_size: BatchSize, reach: int = 0
) -> int | None:
    """The size of the batches, or None if the inputs run whole.

    `reach` is as for `can_cut`. By default the trial stays within a user's `batch_size`, which
    bounds the memory.
    """
    length = num_rows(inputs)
    if batch_size is None or length is None:
        return None
    if batch_size != "auto":
        return batch_size if can_cut(model, inputs, batch_size, reach) else None
    if length <= DEFAULT_BATCH_SIZE or _is_small(model, inputs, length):
        return None
    # Plain layers are safe to cut, and batches that stay in the cache are faster.
    if _may_mix_rows(model) or _has_hooks(model):
        with _trial(model, inputs) as run, suppress(Exception):  # `can_cut` explains a failure.
            if length <= run.rows_that_fit(for_speed=True):
                return None
    reach = min(length // 16, MAX_TRIAL_ROWS)  # The trial then costs a small part of one pass.
    return DEFAULT_BATCH_SIZE if can_cut(model, inputs, DEFAULT_BATCH_SIZE, reach) else None


def can_cut(model: nn.Module, inputs: Inputs, batch_size: int, reach: int = MAX_TRIAL_ROWS) -> bool:
    """Whether the outputs for batches of `inputs`, joined, are the output for all of them.

    The trial finds rows that interact within a batch, or up to `reach` rows apart if that many
    fit in memory.
    """
    length = num_rows(inputs)
    if length is None or length <= batch_size:
        return False
    # Torch's plain layers mix all rows or none. Other code may mix rows at any distance.
    first, reach = (min(batch_size, DEFAULT_BATCH_SIZE), reach) if _may_mix_rows(model) else (0, 0)
    try:
        with _trial(model, inputs) as run:
            counts = run.sizes(min(max(first, _MIN_TRIAL_ROWS), length), min(reach, length))
            if all(_rows_are_independent(run, count, length) for count in counts):
                return True
        reason = "a row's output depends on the other rows"
    except InputError:
        raise
    except Exception as error:
        reason = f"the model fails on a few rows ({error})"
    if num_bytes(inputs) > _MAX_WHOLE_BYTES:
        raise InputError(
            f"the inputs cannot be cut into batches, because {reason}; pass batch_size=None to "
            "run them whole, or a DataLoader that cuts them rightly"
        )
    return False


def can_shuffle(model: nn.Module, inputs: Inputs, batch_size: int) -> bool:
    """Whether training may take the rows in any order. They may interact, as in BatchNorm."""
    length = num_rows(inputs)
    if length is None:
        return False
    if length < 2 or not _may_mix_rows(model) or _is_lazy(model):
        return True
    with _trial(model, inputs) as run:
        try:
            counts = run.sizes(min(max(batch_size, 3), length), min(MAX_TRIAL_ROWS, length))
            return all(_ignores_order(run, count) for count in counts)
        except Exception:  # If it fails on all rows too, the training step will raise the error.
            return num_bytes(inputs) > _MAX_WHOLE_BYTES or run.fails_on_all_rows()


class _Trial:
    """Runs a model on chosen rows. Its own noise, such as dropout's, is the same each time."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs

    def __call__(self, rows: Tensor | slice) -> Tensor:
        with same_random_state(self.model):
            return self._run(rows)

    def is_stochastic(self, rows: Tensor) -> bool:
        """Whether two equal calls differ, through noise or a state. Then no comparison counts."""
        with same_random_state(self.model):
            return not _are_close(self._run(rows), self._run(rows), _SAME_SHAPE)

    def sizes(self, first: int, reach: int) -> Iterator[int]:
        """How many rows to try: `first`, and then as many more as fit, up to `reach`."""
        yield first
        if reach > first and (most := min(reach, self.rows_that_fit())) > first:
            yield most

    def rows_that_fit(self, for_speed: bool = False) -> int:
        """Extrapolated from the largest activation for a few rows.

        `for_speed` lowers the limit for a CNN of plain layers, whose rows are surely images.
        Another model's rows may be a series, with a lag that no short trial would show.
        """
        batch = self._batch(slice(_MEASURED_ROWS))
        trace = _Activations()
        with same_random_state(self.model), _torch.OperatorWatch(trace.record):
            call_model(self.model, batch)
        is_plain_cnn = trace.is_plain and trace.has_convolution
        room: float = _MAX_FAST_BYTES if for_speed and is_plain_cnn else _MAX_ACTIVATION_BYTES
        if (free := free_bytes(device_of(self.model))) is not None:
            room = free * _SHARE_OF_FREE_MEMORY
        return int(_MEASURED_ROWS * room / max(trace.most_bytes, num_bytes(batch), 1))

    def fails_on_all_rows(self) -> bool:
        try:
            self(slice(None))
        except Exception:
            return True
        return False

    def _run(self, rows: Tensor | slice) -> Tensor:
        return call_model(self.model, self._batch(rows))

    def _batch(self, rows: Tensor | slice) -> Inputs:
        return cloned(to_device(take(self.inputs, rows), device_of(self.model)))


class _Activations:
    """The largest tensor made from the measured rows, and what kinds of operator ran on them."""

    most_bytes, is_plain, has_convolution = 0, True, False

    def record(self, operator: Any, args: tuple, kwargs: object, output: object) -> None:
        if any(tensor.is_nested for tensor in tensors_in((args, output))):
            self.is_plain = False  # A transformer's padded batch, which has no shape to read.
            return
        by_row = [tensor for tensor in tensors_in(output) if tensor.numel() % _MEASURED_ROWS == 0]
        self.most_bytes = max([self.most_bytes, *map(num_bytes, by_row)])
        if any(tensor.shape[:1] == (_MEASURED_ROWS,) for tensor in tensors_in((args, output))):
            name = operator.__name__.partition(".")[0]
            is_plain = torch.Tag.pointwise in operator.tags or _PLAIN_OPERATORS.fullmatch(name)
            keeps_rows = all(t.shape[:1] == (_MEASURED_ROWS,) for t in tensors_in(output)[:1])
            self.is_plain &= bool(is_plain) and keeps_rows
            self.has_convolution |= name == "convolution"


@contextmanager
def _trial(model: nn.Module, inputs: Inputs) -> Iterator[_Trial]:
    with (
        evaluating(model),
        same_random_state(model),
        uncompiled(),
        holding([(q, held_noise(q)) for q in free_posteriors(model)]),
        turns_of(model)[0].taken(),
    ):
        yield _Trial(model, inputs)


def _rows_are_independent(run: _Trial, count: int, length: int) -> bool:
    rows, third = torch.arange(count, device="cpu"), max(count // 3, 1)
    together = run(rows)
    pieces = torch.cat([run(rows[:third]), run(rows[third:])])
    if pieces.shape != together.shape:
        return False
    if not _are_close(pieces, together, _ACROSS_SHAPES) and not run.is_stochastic(rows):
        return False
    # Replace the middle third. The outputs of the first and last thirds must not change.
    swapped = run(torch.cat([rows[:third], length - 1 - rows[third:-third], rows[-third:]]))
    share = len(together) // count * third
    before, after = (torch.cat([out[:share], out[-share:]]) for out in (together, swapped))
    return _are_close(after, before, _SAME_SHAPE)


def _ignores_order(run: _Trial, count: int) -> bool:
    rows = torch.arange(count, device="cpu")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(1), device="cpu")
    order = order.flip(0) if torch.equal(order, rows) else order
    output, shuffled = run(rows), run(order)
    if len(output) != count:
        raise InputError("the output has no row for each example")
    return _are_close(shuffled, output[order], _REORDERED) or run.is_stochastic(rows)


def _are_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    # Leave masked logits out of the scale, as one of -1e9 would hide every difference.
    is_masked = (actual == expected) & (expected.abs() > _LARGEST_UNMASKED)
    sizes = expected[~is_masked].nan_to_num(0, 0, 0).abs()
    scale = sizes.max().item() if len(sizes) else 0
    tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def _is_small(model: nn.Module, inputs: Inputs, length: int) -> bool:
    """Whether the inputs fit in memory so clearly that no measurement is needed."""
    if length > _SMALL_ROWS or num_bytes(inputs) > _SMALL_BYTES or _is_lazy(model):
        return False
    return 4 * (estimate_activations(model.parameters(), inputs) or 0) <= _MAX_ACTIVATION_BYTES


def _may_mix_rows(model: nn.Module) -> bool:
    return any(has_own_code(m) or isinstance(m, _MIXING_LAYERS) for m in model.modules())


def _has_hooks(model: nn.Module) -> bool:
    hooks = (hook for module in model.modules() for hook in _torch.hooks_of(module))
    return not all(map(OneDrawPerCall.owns, hooks))


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, model.parameters()))  # type: ignore[attr-defined]
