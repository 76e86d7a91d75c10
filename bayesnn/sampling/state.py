"""What a forward pass may change on a model, kept so that it can be put back."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from bayesnn import _torch
from bayesnn.posteriors import Posterior, Prior
from bayesnn.sampling.calls import is_dense, tensors_in

# The mode and the tables of children, parameters, buffers and hooks.
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def stateful_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that a forward pass might change."""
    return [module for module in model.modules() if not isinstance(module, Posterior | Prior)]


class SavedState:
    """A model's buffers and attributes, such as running statistics, a cache or a hidden state."""

    def __init__(self, model: nn.Module) -> None:
        # A lazy module keeps the sizes that its first call gives it.
        modules = [m for m in stateful_modules(model) if not isinstance(m, LazyModuleMixin)]
        self._modules = [_SavedModule(module) for module in modules]
        self.may_change = True

    def restore(self) -> None:
        for saved in self._modules:
            saved.restore()

    def restore_between_draws(self) -> None:
        """`restore`, until one draw shows that the model keeps no state."""
        if self.may_change:
            self.may_change = any(saved.has_changed() for saved in self._modules)
            self.restore()


class _SavedModule:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._size = module, _num_parts(module)
        self._attributes, self._buffers = _attributes_of(module), dict(_torch.buffer_table(module))
        values = [*self._attributes.values(), *self._buffers.values()]
        self._containers = [(v, copy.copy(v)) for v in values if type(v) in (list, dict)]
        self._tensors = [
            (v, v.detach().clone(), _torch.write_count(v)) for v in values if _is_writable(v)
        ]

    def has_changed(self) -> bool:
        return (
            not _same_items(_attributes_of(self._module), self._attributes)
            or not _same_items(_torch.buffer_table(self._module), self._buffers)
            or not all(_same_items(now, before) for now, before in self._containers)
            or any(_torch.write_count(tensor) != count for tensor, _, count in self._tensors)
        )

    def restore(self) -> None:
        module = self._module
        if _num_parts(module) != self._size:  # It built a layer, and must remember that.
            return
        for name in vars(module).keys() - self._attributes.keys() - _OF_EVERY_MODULE:
            del vars(module)[name]
        vars(module).update(self._attributes)
        if not _same_items(buffers := _torch.buffer_table(module), self._buffers):
            _refill(buffers, self._buffers)
        for now, before in self._containers:
            # A list of plain values is a log, which is the user's to keep.
            if not _same_items(now, before) and tensors_in([now, before]):
                _refill(now, before)
        for tensor, values, _ in self._tensors:
            if tensor.shape != values.shape:  # Resized, as by an observer.
                tensor.data = values.clone()
            else:
                # Through `data`, as a graph that awaits its backward may have saved the tensor.
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(values)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name in vars(module).keys() - _OF_EVERY_MODULE}


def _num_parts(module: nn.Module) -> int:
    return len(_torch.child_table(module)) + len(_torch.parameter_table(module))


def _is_writable(value: Any) -> bool:
    return isinstance(value, Tensor) and is_dense(value) and 0 not in value.stride()


def _same_items(now: Any, before: Any) -> bool:
    """Whether two lists, or two dicts, hold the very same objects."""
    if isinstance(now, dict):
        return now.keys() == before.keys() and all(now[key] is before[key] for key in now)
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(items)
