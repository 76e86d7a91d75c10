"""Running a model without leaving a trace on it."""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.slot import Hold
from bayesnn.sampling.calls import Inputs, call_model, cloned, device_of
from bayesnn.sampling.modes import holding
from bayesnn.sampling.state import SavedState, stateful_modules

_locks: weakref.WeakKeyDictionary[nn.Module, AbstractContextManager[object]] = (
    weakref.WeakKeyDictionary()
)
_generator_lock = threading.RLock()


def lock_of(model: nn.Module) -> AbstractContextManager[object]:
    """The lock by which threads take turns with a model, because a held draw is state on it."""
    return _locks.setdefault(model, threading.RLock())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[SavedState]:
    """`eval()` and `no_grad()`. Afterwards, each module has its mode and its state back."""
    with lock_of(model), torch.no_grad():
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        state = SavedState(stateful_modules(model))
        try:
            yield state
        finally:
            state.restore()
            for module, training in modes:  # Parents come first, and `train` may be overridden.
                if module.training != training:
                    module.train(training)


def uncompiled() -> AbstractContextManager[object]:
    """A context for a trial call: compiled code ignores new hooks, and would compile again."""
    is_in_use = "torch._dynamo" in sys.modules  # Importing it takes seconds.
    return torch.compiler.set_stance("force_eager") if is_in_use else nullcontext()


def random_state(device: torch.device) -> Tensor:
    """The state of the generators that a model on `device` may draw from."""
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.cat([torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)])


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
            for gpu in devices:
                state = torch.Generator(gpu).manual_seed(seed).get_state()
                torch.get_device_module(gpu).set_rng_state(state, gpu)
        yield


@contextmanager
def repeatable_noise(seed: int, device: torch.device) -> Iterator[None]:
    """`seeded_generators`, for one thread at a time, as all share the generators."""
    with _generator_lock, seeded_generators(seed, device):
        yield


def call_with_gradients(model: nn.Module, inputs: Inputs) -> Tensor | None:
    """An output with only the plain parameters in its graph, or None if it cannot give one."""
    with torch.inference_mode(False), torch.enable_grad(), same_random_state(model):
        holds = [(q, Hold("weights", q.mean.detach().clone())) for _, q in named_posteriors(model)]
        inputs = cloned(_torch.tree_map_only(Tensor, Tensor.detach, inputs))
        with holding(holds):
            try:
                return call_model(model, inputs)
            except RuntimeError:
                return None
