"""Whether a model's inputs may be cut into batches along their first dimension.

Shapes cannot tell: a graph's nodes and a series' time steps look just like examples. So the model
is tried on a few rows, under one draw, with no effect on any later draw.
"""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.sampling.calls import (
    call_model,
    cloned,
    common_length,
    device_of,
    is_batch_object,
    num_bytes,
    take,
    to_device,
)
from bayesnn.sampling.draws import free_posteriors
from bayesnn.sampling.evaluating import evaluating, same_attributes, same_random_state
from bayesnn.sampling.holds import held_noise, holding
from bayesnn.sampling.turns import turns_of

_MIN_TRIAL_ROWS, _MAX_TRIAL_ROWS = 6, 512
_LARGEST_UNMASKED = 100
# Larger inputs run whole only on request, as the activations may not fit in memory.
_MAX_WHOLE_BYTES = 2**26
# Another batch size may select another algorithm, so only a clear difference counts there.
_ACROSS_SHAPES, _REORDERED, _SAME_SHAPE = 0.02, 1e-3, 1e-5
_MIXING_LAYERS = nn.RNNBase, nn.MultiheadAttention


def num_rows(inputs: Any) -> int | None:
    """How many rows `inputs` has, or None if cutting its tensors would leave some part behind."""
    length = common_length(inputs)

    def is_uncut(node: Any) -> bool:
        if isinstance(node, PackedSequence) or is_batch_object(node):
            return True
        if isinstance(node, Tensor | str) or not isinstance(node, Sized):
            return False
        has_tensors = any(isinstance(leaf, Tensor) for leaf in _torch.tree_leaves(node))
        return not has_tensors and getattr(node, "ndim", 1) > 0 and len(node) == length

    return None if any(map(is_uncut, _torch.tree_leaves(inputs, is_uncut))) else length


def can_cut(model: nn.Module, inputs: Any, batch_size: int) -> bool:
    """Whether the outputs for batches of `inputs`, joined, are the output for all of them."""
    length = num_rows(inputs)
    if length is None or length <= batch_size:
        return False
    # Torch's plain layers mix all rows or none. Other code may reach over any distance.
    reach = min(batch_size, _MAX_TRIAL_ROWS) if _may_mix_rows(model) else 0
    try:
        with _trial(model, inputs) as run:
            if _rows_stand_alone(run, min(max(reach, _MIN_TRIAL_ROWS), length), length):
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


def can_shuffle(model: nn.Module, inputs: Any, batch_size: int) -> bool:
    """Whether training may take the rows in any order. As in BatchNorm, they may still interact."""
    length = num_rows(inputs)
    if length is None:
        return False
    if length < 2 or not _may_mix_rows(model) or _is_lazy(model):
        return True
    with _trial(model, inputs) as run:
        try:
            return _ignores_order(run, min(max(batch_size, 3), length))
        except Exception:  # Unless all the rows together do work, the step will raise it.
            return num_bytes(inputs) > _MAX_WHOLE_BYTES or run.fails_on_all_rows()


class _Trial:
    """Runs a model on chosen rows. Noise of its own, such as dropout's, is the same each time."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self.model, self.inputs = model, inputs

    def __call__(self, rows: Tensor | slice) -> Tensor:
        with same_random_state(self.model):
            return self._run(rows)

    def varies(self, rows: Tensor) -> bool:
        """Whether two calls differ, through noise or a state, so that no others need agree."""
        with same_random_state(self.model):
            return not _are_close(self._run(rows), self._run(rows), _SAME_SHAPE)

    def fails_on_all_rows(self) -> bool:
        try:
            self(slice(None))
        except Exception:
            return True
        return False

    def _run(self, rows: Tensor | slice) -> Tensor:
        batch = to_device(take(self.inputs, rows), device_of(self.model))
        return call_model(self.model, cloned(batch))


@contextmanager
def _trial(model: nn.Module, inputs: Any) -> Iterator[_Trial]:
    with (
        evaluating(model),
        same_random_state(model),
        same_attributes(model.modules()),
        holding([(q, held_noise(q)) for q in free_posteriors(model)]),
        turns_of(model)[0].taken(),
    ):
        yield _Trial(model, inputs)


def _rows_stand_alone(run: _Trial, count: int, length: int) -> bool:
    rows, third = torch.arange(count, device="cpu"), max(count // 3, 1)
    together = run(rows)
    pieces = torch.cat([run(rows[:third]), run(rows[third:])])
    if pieces.shape != together.shape:
        return False
    if not _are_close(pieces, together, _ACROSS_SHAPES) and not run.varies(rows):
        return False
    # With other rows in the middle, the first and the last must put out what they did.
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
    return _are_close(shuffled, output[order], _REORDERED) or run.varies(rows)


def _are_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    # A masked logit sets no scale: one of -1e9 would hide every difference.
    is_masked = (found == expected) & (expected.abs() > _LARGEST_UNMASKED)
    sizes = expected[~is_masked].nan_to_num(0, 0, 0).abs()
    scale = sizes.max().item() if len(sizes) else 0
    tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    return torch.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def _may_mix_rows(model: nn.Module) -> bool:
    return not all(map(_is_plain_layer, model.modules()))


def _is_plain_layer(module: nn.Module) -> bool:
    home = getattr(module, "plain_class", type(module)).__module__
    return home.startswith(("torch.nn.", "bayesnn.")) and not isinstance(module, _MIXING_LAYERS)


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, model.parameters()))  # type: ignore[attr-defined]
