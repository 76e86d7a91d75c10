"""A record of the operations between the correlated layers and the model's output."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bayesnn import _torch
from bayesnn.layers.recording import Call
from bayesnn.predicting.closed_form.rules import CUTS, RULES, Edge, edges_of_parts

_READS_NO_VALUES = {"detach", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones"}
_IN_PLACE = re.compile(r"\w*[a-z0-9]_|__i(add|sub|mul|truediv|floordiv|mod|pow)__")
_OVERWRITTEN = "a tensor that the model overwrites"
_UNSEEN = "TorchScript, an extension, or an autograd.Function"

_numbers = itertools.count()


@dataclass(eq=False)
class Node:
    """A tensor that depends on the correlated layers.

    Attributes:
        parents: the nodes of the arguments that gave it, each with the derivative in it.
        saved: the tensors that those derivatives read, each with its count of writes.
        call: the correlated layer's call, if the tensor is the output of one.
        missing: an operation on the way here that has no rule.
    """

    parents: list[tuple["Node", Edge]] = field(default_factory=list)
    saved: list[tuple[Tensor, int | None]] = field(default_factory=list)
    call: Call | None = None
    missing: str | None = None
    number: int = field(default_factory=_numbers.__next__)

    def ancestry(self) -> list["Node"]:
        """This node and all that it depends on, the latest first."""
        seen, waiting = {self}, [self]
        while waiting:
            parents = {parent for parent, _ in waiting.pop().parents} - seen
            seen |= parents
            waiting += parents
        return sorted(seen, key=lambda node: -node.number)

    def why_no_gradients(self) -> str | None:
        """The operation that keeps `gradients` from working, if there is one."""
        for node in self.ancestry():
            if node.missing or not node.is_intact():
                return node.missing or _OVERWRITTEN
            if any(edge.pull is None for _, edge in node.parents):
                return "an operation across the examples of a batch"
        return None

    def is_intact(self) -> bool:
        return all(_torch.write_count(tensor) == count for tensor, count in self.saved)

    def gradients(self, directions: Tensor) -> list[tuple[Call, Tensor]]:
        """Each layer's call, with the gradients at its output along each of `directions`."""
        grads, reached = {self: directions}, []
        for node in self.ancestry():
            grad = grads.pop(node)
            if node.call is not None:
                reached.append((node.call, grad))
            for parent, edge in node.parents:
                pulled = edge.pull(grad)  # type: ignore[misc]
                grads[parent] = grads[parent] + pulled if parent in grads else pulled
        return reached


class Tape(TorchFunctionMode):
    """It leaves the model's tensors plain, and looks their nodes up by identity.

    Args:
        is_guarded: whether gradients are on, with all parameters frozen. `requires_grad` then shows
            a tensor that came from the layers by code that no function mode sees.
    """

    def __init__(self, is_guarded: bool) -> None:
        super().__init__()
        self.is_guarded, self.num_layer_values = is_guarded, 0
        self._is_exporting = torch.compiler.is_exporting()
        self._nodes = WeakIdKeyDictionary()
        self._is_paused = False

    @contextmanager
    def following(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """It starts after the first layer's call, so that a backbone keeps its fused kernels."""
        has_started = False

        def after(layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: Tensor) -> Tensor:
            nonlocal has_started
            self._is_paused = True
            output = self._add_call(layer, args[0] if args else kwargs["input"], output)
            self._is_paused = False
            if not has_started:
                has_started = True
                stack.enter_context(self)
            return output

        with ExitStack() as stack:
            for layer in layers:
                hook = layer.register_forward_hook(after, with_kwargs=True, prepend=True)
                stack.enter_context(hook)
            yield

    def node_of(self, tensor: Tensor) -> Node | None:
        """None for a tensor that does not depend on the layers."""
        node, count = self._nodes.get(tensor, (None, None))
        if node is None:
            return Node(missing=_UNSEEN) if self.is_guarded and tensor.requires_grad else None
        return node if count == _torch.write_count(tensor) else Node(missing=_OVERWRITTEN)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [] if self._is_paused else _tensors_in([*args, *kwargs.values()])
        if not any(self.node_of(tensor) for tensor in tensors):
            return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        is_in_place = kwargs.get("inplace") or _IN_PLACE.fullmatch(name)
        # A rule reads the arguments later, so it gets copies of those that may change.
        may_change = tensors if self._is_exporting else tensors[:1] if is_in_place else []
        copies = {id(tensor): tensor.clone() for tensor in may_change}
        nodes = {id(copies.get(id(t), t)): node for t in tensors if (node := self.node_of(t))}
        result = func(*args, **kwargs)

        name = name.strip("_")
        outputs = _tensors_in([args[0] if name == "setitem" else result])
        outputs = [
            output for output in outputs if output.is_floating_point() or output.is_complex()
        ]
        if not outputs or name in _READS_NO_VALUES:
            return result
        if (
            result is tensors[0] and not is_in_place and "out" not in kwargs
        ):  # As from dropout, or a needless cast.
            return result
        if copies:
            args, kwargs = _torch.tree_map_only(
                Tensor, lambda tensor: copies.get(id(tensor), tensor), (args, kwargs)
            )
        is_unseen = self.is_guarded and not torch.is_grad_enabled()
        saved = _with_write_counts([copies.get(id(tensor), tensor) for tensor in tensors])
        for output, edges in zip(outputs, _edges(name, outputs, args, kwargs), strict=True):
            node = Node(missing=_UNSEEN) if is_unseen else _node(name, nodes, edges, saved)
            self._nodes[output] = node, _torch.write_count(output)
        return result

    def _add_call(self, layer: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        self.num_layer_values += 0 if self._is_exporting else output.numel()
        before = self.node_of(output)
        if self.is_guarded and not output.requires_grad:
            output = output.detach().requires_grad_().clone()  # A leaf cannot be overwritten.
        if before is not None and before.missing:
            node = before
        else:
            x = x.clone() if self._is_exporting else x
            parents = [] if before is None else [(before, Edge(None, lambda grad: grad))]
            node = Node(parents, _with_write_counts([x]), Call(layer, x, output.detach()))
        self._nodes[output] = node, _torch.write_count(output)
        return output


def _edges(name: str, outputs: list[Tensor], args: Any, kwargs: Any) -> list[list[Edge]]:
    """For each output. There are none without a rule, or if it does not take these arguments."""
    with suppress(TypeError):
        if name in CUTS:
            return edges_of_parts(outputs, args[0], CUTS[name](*args, **kwargs))
        if name in RULES and len(outputs) == 1:
            return [RULES[name](outputs[0], *args, **kwargs)]
    return [[] for _ in outputs]


def _node(name: str, nodes: dict[int, Node], edges: list[Edge], saved: list[Any]) -> Node:
    """`nodes` has the arguments' nodes, by their ids. Past a missing rule, nothing is kept."""
    for node in nodes.values():
        if node.missing:
            return node
    parents = [(nodes[id(edge.argument)], edge) for edge in edges if id(edge.argument) in nodes]
    # This counts an argument that is given twice, as in x @ x, twice.
    is_covered = len(parents) == sum(id(tensor) in nodes for tensor, _ in saved)
    return Node(parents, saved) if is_covered else Node(missing=name)


def _with_write_counts(tensors: list[Tensor]) -> list[tuple[Tensor, int | None]]:
    return [(tensor, _torch.write_count(tensor)) for tensor in tensors]


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """It looks one list deep, as torch's own walk would slow every operation."""
    nests = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [item for nest in nests for item in nest if isinstance(item, Tensor)]
