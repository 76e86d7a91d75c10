"""Finding which positions of a sequence are padding, so that a score can leave them out."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from bayesnn.sampling.calls import Inputs, arguments_of, is_dense

# The usual names of masks, and whether 0 marks the padding in each.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}


class Padding(NamedTuple):
    """An argument of a module, of shape (examples, positions, ...), that shows the padding.

    Attributes:
        position: its place among the positional arguments, or -1.
        marks_padding: whether the positions that hold `value` are the padding, or the rest.
    """

    module: str
    argument: str
    position: int
    value: float
    marks_padding: bool

    def given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        is_positional = 0 <= self.position < len(args)
        tensor = args[self.position] if is_positional else kwargs.get(self.argument)
        if not isinstance(tensor, Tensor) or not is_dense(tensor):
            return None
        most_dims = 2 if self.argument in _MASKS else 3
        return tensor if 2 <= tensor.ndim <= most_dims else None

    def is_real(self, tensor: Tensor) -> Tensor:
        """Whether each position is no padding, in shape (examples, positions)."""
        differs = _differs(tensor, self.value)
        return differs if self.marks_padding else ~differs


def paddings_of(name: str, network: nn.Module, batches: Sequence[Inputs]) -> list[Padding]:
    """The masks that its modules take, and the inputs that `batches` show to be padded."""
    return [*_padded_inputs(name, network, batches), *_named_masks(name, network)]


def _named_masks(name: str, module: nn.Module) -> Iterator[Padding]:
    """Only the outermost: inner modules get the same mask, in forms of their own."""
    parameters = _parameters(module)
    if argument := next((each for each in _MASKS if each in parameters), None):
        yield Padding(name, argument, parameters[argument], 0, _MASKS[argument])
        return
    for child_name, child in module.named_children():
        yield from _named_masks(f"{name}.{child_name}".lstrip("."), child)


def _padded_inputs(name: str, network: nn.Module, batches: Sequence[Inputs]) -> Iterator[Padding]:
    calls, parameters = [arguments_of(batch) for batch in batches], _parameters(network)
    by_position = {position: argument for argument, position in parameters.items()}
    places = [(by_position.get(index, ""), index) for index in range(len(calls[0].args))]
    places += [(argument, parameters.get(argument, -1)) for argument in calls[0].kwargs]
    embeddings = (module for module in network.modules() if isinstance(module, nn.Embedding))
    padding_idx = getattr(next(embeddings, None), "padding_idx", None)
    for argument, position in places:
        padding = Padding(name, argument, position, 0, True)
        given = [tensor for call in calls if _is_sequences(tensor := padding.given(*call))]
        if argument in _MASKS or len(given) < len(calls):
            continue
        value = _filler(given)  # type: ignore[arg-type]
        if not given[0].is_floating_point():  # type: ignore[union-attr]
            value, padding_idx = padding_idx if value is None else value, None
        if value is not None:
            yield padding._replace(value=value)


def _is_sequences(tensor: Tensor | None) -> bool:
    """Whether it holds tokens, or a vector for each position. A mask holds neither."""
    if tensor is None or not tensor.numel():
        return False
    return tensor.ndim == 3 if tensor.is_floating_point() else bool(tensor.max() > 1)


def _filler(batches: Sequence[Tensor]) -> float | None:
    """The value, if any, that fills the end of some rows, or else the start, and nothing else."""
    for rows in batches, [batch.flip(1) for batch in batches]:
        ends = [
            value for batch in rows for value in batch[:, -1].reshape(len(batch), -1)[:, 0].tolist()
        ]
        value = max(sorted(set(ends)), key=ends.count)
        masks = [_differs(batch, value) for batch in rows]
        is_only_at_ends = not any((mask[:, 1:] & ~mask[:, :-1]).any() for mask in masks)
        if is_only_at_ends and any(((~mask).sum(1) > 1).any() for mask in masks):
            return value
    return None


def _differs(tensor: Tensor, value: float) -> Tensor:
    return tensor != value if tensor.ndim == 2 else (tensor != value).any(2)


def _parameters(module: nn.Module) -> dict[str, int]:
    """The position of each named parameter of `forward`, which is -1 for a keyword alone."""
    parameters = inspect.signature(module.forward).parameters.values()
    return {
        each.name: -1 if each.kind is each.KEYWORD_ONLY else position
        for position, each in enumerate(parameters)
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
