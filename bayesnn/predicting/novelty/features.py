"""Reading the inputs of some of a model's layers during a pass, as a vector for each example."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from bayesnn import _torch
from bayesnn.posteriors import Posterior
from bayesnn.predicting.moments import mean_of
from bayesnn.predicting.novelty.distances import full_precision
from bayesnn.predicting.novelty.padding import Padding, paddings_of
from bayesnn.sampling.calls import Inputs, common_length, take
from bayesnn.sampling.evaluating import lock_of, uncompiled

Run = Callable[[Inputs], object]
# By layer, its features in one or two parts, each of shape (examples, width).
Features = dict[str, list[Tensor]]

# Neighbouring layers see much the same, and so do a mixture's networks. More would add only cost.
_MAX_TAPS, _MAX_NETWORKS = 8, 3
_MAX_WIDTH = 2048
_LAYERS = nn.Linear, _torch.Convolution, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase


class Tap(NamedTuple):
    """A layer whose input is read, in its first call.

    Attributes:
        example_dim: the input's dimension along which the examples lie.
        paddings: the arguments that may show which of its positions are padding.
    """

    layer: str
    example_dim: int
    paddings: tuple[Padding, ...]


@contextlib.contextmanager
def reading(model: nn.Module, taps: Sequence[Tap]) -> Iterator[Features]:
    """A pass inside fills the result."""
    features: Features = {}

    def read(tap: Tap, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if tap.layer in features or (value := _first_input(args, kwargs)) is None:
            return
        tensor, is_real = _laid_out(layer, value, tap.example_dim)
        averaging = None if is_real is None else _averaging(is_real)
        for padding in reversed(tap.paddings):  # The masks come after the padded inputs.
            if averaging is None and padding in marks and _fits(marks[padding], tensor):
                averaging = averaging_by(padding)
        # A layer may get only some of the rows, as an expert does.
        if not features or tensor.shape[0] == next(iter(features.values()))[0].shape[0]:
            features[tap.layer] = _summary(tensor, averaging)

    @functools.cache
    def averaging_by(padding: Padding) -> Tensor:
        return _averaging(padding.is_real(marks[padding]))

    paddings = list(dict.fromkeys(padding for tap in taps for padding in tap.paddings))
    hooks = [(tap.layer, functools.partial(read, tap)) for tap in taps]
    with _hooked(model, paddings, hooks) as marks:
        yield features


def find_taps(model: nn.Module, run: Run, batches: Sequence[tuple[Inputs, int]]) -> list[list[Tap]]:
    """For each network, layers that every pass calls with a row for each example.

    Each batch comes with its number of examples.
    """
    if not batches:
        return []
    names, inputs = _network_names(model)[:_MAX_NETWORKS], [inputs for inputs, _ in batches]
    paddings = {name: paddings_of(name, model.get_submodule(name), inputs) for name in names}
    trials = [_trial(model, run, *batch, paddings) for batch in batches]
    # Another size tells the examples from the positions, if there were equally many.
    if (size := batches[0][1]) > 2 and common_length(inputs[0]) == size:
        fewer = 3 if size > 3 else 2
        with contextlib.suppress(RuntimeError, IndexError, ValueError):  # Rows may be linked.
            trials.append(_trial(model, run, take(inputs[0], slice(fewer)), fewer, paddings))
    agreed = (_agreed([trial.get(layer, []) for trial in trials]) for layer in trials[0])
    usable = [tap for tap in agreed if tap is not None]
    return [_evenly_spaced([t for t in usable if _is_inside(t.layer, name)]) for name in names]


def _evenly_spaced(taps: Sequence[Tap]) -> list[Tap]:
    count = min(len(taps), _MAX_TAPS)
    return [taps[round(i * (len(taps) - 1) / max(count - 1, 1))] for i in range(count)]


def _trial(
    model: nn.Module, run: Run, inputs: Inputs, size: int, paddings: dict[str, list[Padding]]
) -> dict[str, list[Tap]]:
    """For each layer, in the order of the calls, the ways to read it that suit this batch."""
    options: dict[str, list[Tap]] = {}
    recent: collections.deque[tuple[str, object]] = collections.deque(maxlen=3)

    def look(
        network: str, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if name in options:
            return
        options[name], value = [], _first_input(args, kwargs)
        # A query, a key and a value are often made from one tensor.
        if value is None or any(value is seen and network == of for of, seen in recent):
            return
        recent.append((network, value))
        seen = [padding for padding in paddings[network] if padding in marks]
        for dim in _example_dims(layer, value, size):
            tensor, is_real = _laid_out(layer, value, dim)
            misfits = [padding for padding in seen if not _fits(marks[padding], tensor)]
            # Positions that no mask describes may hold padding: after a strided convolution, or in
            # a text that is read as an image.
            lengths = [marks[padding].shape[1] for padding in seen]
            is_text = tensor.ndim == 3 or any(side in lengths for side in tensor.shape[2:])
            if not is_text or is_real is not None or not seen or len(misfits) < len(seen):
                fitting = [padding for padding in paddings[network] if padding not in misfits]
                options[name].append(Tap(name, dim, tuple(fitting) if tensor.ndim == 3 else ()))

    hooks = [
        (name, functools.partial(look, network, name))
        for network in paddings
        for name in _layers_in(model, network)
    ]
    every_padding = [padding for each in paddings.values() for padding in each]
    with _hooked(model, every_padding, hooks) as marks:
        run(inputs)
    return options


def _agreed(options: Sequence[Sequence[Tap]]) -> Tap | None:
    """The first way to read a layer that suits every batch."""
    for tap in options[0]:
        alike = [t for each in options for t in each if t.example_dim == tap.example_dim]
        if len(alike) == len(options):
            paddings = (p for p in tap.paddings if all(p in other.paddings for other in alike))
            return tap._replace(paddings=tuple(paddings))
    return None


def _network_names(model: nn.Module) -> list[str]:
    """A mixture or an ensemble is a list of networks."""
    is_list = isinstance(model, nn.ModuleList) and type(model).__module__.startswith("bayesnn.")
    return [name for name, _ in model.named_children()] if is_list else [""]


def _is_inside(layer: str, network: str) -> bool:
    return not network or f"{layer}.".startswith(f"{network}.")


def _layers_in(model: nn.Module, network: str) -> list[str]:
    """The modules that ask to be read, by `shows_novelty`, or else all the layers."""
    modules = dict(model.get_submodule(network).named_modules(prefix=network))
    asking = [name for name, module in modules.items() if getattr(module, "shows_novelty", False)]
    return asking or [name for name, module in modules.items() if _is_layer(module)]


def _is_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's layers, or another that holds a matrix and no layers."""
    is_leaf = all(isinstance(child, Posterior) for child in module.children())
    return isinstance(module, _LAYERS) or (
        is_leaf
        and not isinstance(module, Posterior)
        and any(parameter.ndim == 2 for parameter in module.parameters())
    )


@contextlib.contextmanager
def _hooked(
    model: nn.Module, paddings: Sequence[Padding], hooks: Sequence[tuple[str, Callable[..., None]]]
) -> Iterator[dict[Padding, Tensor]]:
    """Hook these modules. The result gets the arguments that mark padding, from the first call."""
    marks: dict[Padding, Tensor] = {}

    def mark(padding: Padding, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (tensor := padding.given(args, kwargs)) is not None:
            marks.setdefault(padding, mean_of(tensor))

    hooks = [*((each.module, functools.partial(mark, each)) for each in paddings), *hooks]
    with contextlib.ExitStack() as stack:
        if not torch.compiler.is_compiling():
            stack.enter_context(lock_of(model))  # Another thread's pass would reach the hooks.
            # Inside torch.compile's wrapper, which has this child, new hooks would be ignored.
            if any("_orig_mod" in name for name, _ in hooks):
                stack.enter_context(uncompiled())
        for name, hook in hooks:
            handle = model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
            stack.enter_context(handle)
        yield marks


def _first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | PackedSequence | None:
    value = args[0] if args else next(iter(kwargs.values()), None)
    if isinstance(value, PackedSequence):
        return value
    if not isinstance(value, Tensor) or not (tensor := mean_of(value)).is_floating_point():
        return None
    return (
        value if tensor.is_nested or (tensor.layout == torch.strided and tensor.ndim > 1) else None
    )


def _example_dims(layer: nn.Module, value: Tensor | PackedSequence, size: int) -> list[int]:
    if isinstance(value, PackedSequence):
        return [0] if value.batch_sizes[0] == size else []
    tensor = mean_of(value)
    is_first = tensor.is_nested or isinstance(layer, _torch.Convolution)
    return [dim for dim in range(1 if is_first else tensor.ndim - 1) if tensor.size(dim) == size]


def _laid_out(
    layer: nn.Module, value: Tensor | PackedSequence, example_dim: int
) -> tuple[Tensor, Tensor | None]:
    """The input as (examples, channels, positions...), and its real positions if it knows them."""
    if isinstance(value, PackedSequence):
        tensor, lengths = pad_packed_sequence(value._replace(data=mean_of(value.data)), True)
    elif (tensor := mean_of(value)).is_nested:  # torch's encoder makes these from a mask.
        lengths = torch.tensor([len(row) for row in tensor.unbind()], device="cpu")
        tensor = tensor.to_padded_tensor(0.0)
    elif isinstance(layer, _torch.Convolution) or (tensor.ndim == 2 and not example_dim):
        return tensor, None
    else:
        return tensor.movedim((example_dim, -1), (0, 1)), None
    positions = torch.arange(tensor.shape[1], device="cpu")
    return tensor.mT, (positions < lengths[:, None]).to(tensor.device)


def _fits(marks: Tensor, tensor: Tensor) -> bool:
    """Whether `marks` has an entry for each of the tensor's examples and positions."""
    return tensor.ndim == 3 and marks.shape[:2] == tensor.shape[::2]


def _averaging(is_real: Tensor) -> Tensor:
    """The weights of a mean over the real positions, in shape (examples, 1, positions)."""
    weights = is_real[:, None].float()
    return weights / weights.sum(2, keepdim=True).clamp_min(1.0)


def _summary(tensor: Tensor, averaging: Tensor | None) -> list[Tensor]:
    """A vector as it is; or over the positions, each channel's mean and root mean square."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.dtype.itemsize < 4:
        tensor = tensor.float()
    if tensor.ndim == 2:
        return [_narrowed(tensor, _MAX_WIDTH)]
    if averaging is not None:
        tokens, averaging = tensor.mT, averaging.to(tensor.dtype)
        with full_precision(tensor.device):
            means, roots = (averaging @ tokens)[:, 0], (averaging @ (tokens * tokens))[:, 0].sqrt()
    elif tensor.is_contiguous():
        dims, count = list(range(2, tensor.ndim)), math.prod(tensor.shape[2:])
        means, roots = tensor.mean(dims), torch.linalg.vector_norm(tensor, dim=dims) / count**0.5
    else:  # Here `vector_norm` is slower than a copy.
        dims = list(range(2, tensor.ndim))
        means, roots = tensor.mean(dims), (tensor * tensor).mean(dims).sqrt()
    return [_narrowed(each, _MAX_WIDTH // 2) for each in (means, roots)]


def _narrowed(rows: Tensor, most: int) -> Tensor:
    """Sums of neighbouring columns, if there are too many."""
    if (group := math.ceil(rows.shape[1] / most)) == 1:
        return rows
    return F.pad(rows, (0, -rows.shape[1] % group)).unflatten(1, (-1, group)).sum(2)
