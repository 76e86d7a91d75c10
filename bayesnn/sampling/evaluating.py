"""Running a model without leaving a trace on it."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from bayesnn import _torch
from bayesnn.posteriors import Prior, named_posteriors
from bayesnn.sampling.calls import call_model, cloned, device_of, is_dense
from bayesnn.sampling.holds import Hold, holding

_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def lock_of(model: nn.Module) -> Any:
    """The lock by which threads take turns with a model, because a held draw is state on it."""
    return _locks.setdefault(model, threading.RLock())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """`eval()` and `no_grad()`, then each submodule's own mode and buffers back."""
    with lock_of(model), torch.no_grad():
        states = [(module, module.training) for module in model.modules()]
        holders = buffer_holders(model)
        buffers = SavedBuffers(holders)
        model.eval()
        try:
            # An attribute may describe a buffer, as a cache's length does, so both go back.
            with same_attributes(holders):
                yield
        finally:
            buffers.restore()
            for module, training in states:  # Parents come first, and `train` may be overridden.
                if module.training != training:
                    module.train(training)


@contextmanager
def same_attributes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put back the plain attributes that the block assigns to. A lazy module keeps its sizes."""
    saved = [(vars(m), dict(vars(m))) for m in modules if not isinstance(m, LazyModuleMixin)]
    try:
        yield
    finally:
        for now, before in saved:
            now.update({name: before[name] for name in before.keys() & now.keys() - {"training"}})


def same_random_state(model: nn.Module) -> AbstractContextManager[None]:
    """Put torch's generators back after the block, so that a trial call changes no later draw."""
    return seeded_generators(None, device_of(model))


@contextmanager
def seeded_generators(seed: int | None, device: torch.device | None) -> Iterator[None]:
    """Seed the CPU's and the device's generators, if there is a seed, and put them back after."""
    devices = [] if device is None or device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for own in devices:
                state = torch.Generator(own).manual_seed(seed).get_state()
                torch.get_device_module(own).set_rng_state(state, own)
        yield


def call_with_gradients(model: nn.Module, inputs: Any, through_weights: bool) -> Tensor | None:
    """An output at the means, for a look at its graph, or None if the model cannot give one."""
    with torch.inference_mode(False), torch.enable_grad(), same_random_state(model):
        means = [(q, q.mean.detach().clone()) for _, q in named_posteriors(model)]
        inputs = cloned(_torch.tree_map_only(Tensor, Tensor.detach, inputs))
        with holding([(q, Hold("weights", w.requires_grad_(through_weights))) for q, w in means]):
            try:
                return call_model(model, inputs)
            except RuntimeError:
                return None


def buffer_holders(model: nn.Module) -> list[nn.Module]:
    """The modules with buffers that a forward pass might change. A prior's never do."""
    holders = (module for module in model.modules() if not isinstance(module, Prior))
    return [module for module in holders if next(module.buffers(recurse=False), None) is not None]


class SavedBuffers:
    """A copy of some modules' buffers, such as running statistics."""

    def __init__(self, holders: Sequence[nn.Module]) -> None:
        self._saved: list[tuple[nn.Module, str, Tensor, Tensor]] = [
            (module, name, buffer, buffer.detach().clone())
            for module in holders
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)  # type: ignore[attr-defined]
        ]

    def restore(self) -> None:
        for module, name, buffer, values in self._saved:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            is_writable = is_dense(buffer) and 0 not in buffer.stride()
            if is_writable and buffer.shape != values.shape:  # Resized, as by an observer.
                buffer.data = values
            elif is_writable:
                # Through `data`, as a graph that awaits its backward may have saved the buffer.
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(values)
