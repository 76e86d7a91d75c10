"""What a forward pass may change on a model, kept so that it can be put back."""

import copy
import dataclasses
import operator
from collections import deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from bayesnn import _torch
from bayesnn.posteriors import Posterior, Prior
from bayesnn.sampling.calls import is_dense

# The mode and the tables of children, parameters, buffers and hooks.
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# A list, a dict, a set, a deque or a tuple.
_Container: TypeAlias = Any
_CONTAINERS = list, dict, set, deque
# Larger attributes are constants as a rule, such as a graph or a vocabulary, and slow to copy.
_MAX_VALUES, _MAX_ITEMS = 2**20, 2**10


def stateful_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that a forward pass might change."""
    return [module for module in model.modules() if not isinstance(module, Posterior | Prior)]


def has_own_code(module: nn.Module) -> bool:
    """Whether it is anything but a layer of torch's or of bayesnn's."""
    home = getattr(module, "plain_class", type(module)).__module__
    return not home.startswith(("torch.nn.", "bayesnn."))


class SavedState:
    """Modules' buffers and attributes, such as running statistics, a cache or a hidden state."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        seen: set[int] = set()
        self._modules = [_SavedModule(module, seen) for module in modules if _may_change(module)]
        self.may_change = bool(self._modules)

    def restore(self) -> None:
        for saved in self._modules:
            saved.restore(trusts_versions=not self.may_change)

    def restore_between_draws(self) -> None:
        """`restore`, until one draw shows that the model keeps no state."""
        if self.may_change:
            self.may_change = self._has_changed()
        if self.may_change:
            self.restore()

    def _has_changed(self) -> bool:
        if any(saved.has_other_objects() or saved.is_written() for saved in self._modules):
            return True
        # A write through `data`, or by a kernel such as BatchNorm's, shows only in the values.
        pairs = [(now, before) for saved in self._modules for now, before, _ in saved.tensors]
        changes = [(now != before).any() for now, before in pairs if not now.is_meta]
        return bool(changes) and bool(torch.stack([c.to(changes[0].device) for c in changes]).any())


class _SavedModule:
    def __init__(self, module: nn.Module, seen: set[int]) -> None:
        self._module, self._size = module, _num_parts(module)
        self._attributes, self._buffers = _attributes_of(module), _buffers_of(module)
        self._containers: list[tuple[_Container, _Container]] = []
        self.tensors: list[tuple[Tensor, Tensor, int | None]] = []
        for buffer in self._buffers.values():
            self._save_values(buffer)
        self._save_all(self._attributes.values(), seen)

    def has_other_objects(self) -> bool:
        if not _same_items(_attributes_of(self._module), self._attributes):
            return True
        # A container that changed but holds no tensor is the user's log, and is left alone.
        changed = [pair for pair in self._containers if not _same_items(*pair)]
        has_tensors = any(_holds_tensors(each) for pair in changed for each in pair)
        return has_tensors or not _same_items(_buffers_of(self._module), self._buffers)

    def is_written(self) -> bool:
        return any(
            _torch.write_count(now) != count or now.shape != before.shape
            for now, before, count in self.tensors
        )

    def restore(self, trusts_versions: bool) -> None:
        if _num_parts(self._module) != self._size:  # It built a layer, which must stay.
            return
        is_written = self.is_written()
        if is_written or self.has_other_objects():
            self._restore_objects()
        for tensor, values, _ in self.tensors if is_written or not trusts_versions else ():
            if tensor.shape != values.shape:  # Resized, as by an observer.
                tensor.data = values.clone()
            elif not (tensor.is_cpu and torch.equal(tensor, values)):  # It may be a read-only map.
                # Through `data`, as a graph that awaits its backward may have saved the tensor.
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(values)

    def _restore_objects(self) -> None:
        """Restore every object, as one may describe another, such as the length of a cache."""
        module, buffers = self._module, _torch.buffer_table(self._module)
        for name in _attributes_of(module).keys() - self._attributes.keys():
            del vars(module)[name]
        vars(module).update(self._attributes)
        for name in _buffers_of(module).keys() - self._buffers.keys():
            del buffers[name]
        for name, buffer in self._buffers.items():
            buffers[name] = buffer
        for now, before in self._containers:
            if not _same_items(now, before):
                now.clear()
                (now.update if isinstance(now, dict | set) else now.extend)(before)

    def _save_all(self, values: Iterable[object], seen: set[int]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                if value.numel() <= _MAX_VALUES:
                    self._save_values(value)
            elif (contents := _contents_of(value)) is not None and id(contents) not in seen:
                seen.add(id(contents))
                if not isinstance(contents, tuple):
                    self._containers.append((contents, copy.copy(contents)))
                self._save_all(_items_in(contents), seen)

    def _save_values(self, tensor: Tensor | None) -> None:
        if tensor is not None and is_dense(tensor) and 0 not in tensor.stride():
            self.tensors.append((tensor, tensor.detach().clone(), _torch.write_count(tensor)))


def _may_change(module: nn.Module) -> bool:
    if isinstance(module, LazyModuleMixin):  # It keeps the sizes that its first call gives it.
        return False
    return has_own_code(module) or bool(_buffers_of(module)) or bool(_torch.hooks_of(module))


def _attributes_of(module: nn.Module) -> dict[str, object]:
    return {name: vars(module)[name] for name in vars(module).keys() - _MODULE_ATTRIBUTES}


def _buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return dict(_torch.buffer_table(module).items())  # A scripted module's table is no dict.


def _num_parts(module: nn.Module) -> int:
    return len(_torch.child_table(module)) + len(_torch.parameter_table(module))


def _contents_of(value: object) -> _Container | None:
    """A container, or the attributes of a record. Any other object is left as it is."""
    if isinstance(value, (*_CONTAINERS, tuple)):
        return value if len(value) <= _MAX_ITEMS else None
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))
    return getattr(value, "__dict__", None) if is_record else None


def _items_in(container: _Container) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _holds_tensors(container: _Container) -> bool:
    leaves = _torch.tree_leaves(list(_items_in(container)))
    return any(isinstance(leaf, Tensor) for leaf in leaves)


def _same_items(now: _Container, before: _Container) -> bool:
    """Whether two containers of one kind hold the very same objects."""
    if isinstance(now, set):
        return now == before
    if isinstance(now, dict):
        return now.keys() == before.keys() and all(now[key] is before[key] for key in now)
    return len(now) == len(before) and all(map(operator.is_, now, before))
