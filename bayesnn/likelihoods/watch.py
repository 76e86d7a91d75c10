"""The checks that a likelihood makes in a training loop, without slowing each step."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.likelihoods.deferred import DeferredCheck
from bayesnn.likelihoods.heads import is_squashed, leaves_of, require_logits
from bayesnn.likelihoods.targets import can_read

_STEPS_BETWEEN_CHECKS = 100
# A warm-up may start from a learning rate of zero, so the first few steps prove nothing.
_STEPS_FOR_PROOF = 10

# Kept beside the likelihoods, so that no copy or pickle carries one.
_watches: "weakref.WeakKeyDictionary[nn.Module, Watch]" = weakref.WeakKeyDictionary()


def watch_of(likelihood: nn.Module) -> "Watch":
    return _watches.get(likelihood) or _watches.setdefault(likelihood, Watch(likelihood))


def check_scoring(
    likelihood: nn.Module, output: Tensor, target: Tensor | None = None, weight: Any = None
) -> None:
    """Every check of an output and a target that are being scored, where values can be read."""
    if not can_read(output if target is None else target):
        return
    if output.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    watch = watch_of(likelihood)
    watch.see_output(output)
    if target is not None:
        watch.see_target(output, target, weight)


class Watch:
    def __init__(self, likelihood: nn.Module) -> None:
        self._likelihood: Any = weakref.proxy(likelihood)
        self._targets = DeferredCheck(self._check_target, _STEPS_BETWEEN_CHECKS)
        self._checks_devices = True
        self.restart()

    def restart(self) -> None:
        """For another model, or another optimiser."""
        self._parameters: _ParameterWatch | None = None
        self._has_seen_target = False

    def see_output(self, output: Tensor) -> None:
        """Its values are read in the first step, and on a CPU whenever its graph gives cause."""
        if not output.requires_grad or not can_read(output):
            return
        is_first, likelihood = self._parameters is None, self._likelihood
        if likelihood.takes_logits and (is_first or (output.is_cpu and is_squashed(output))):
            require_logits(output, likelihood)
        self._parameters = self._parameters or _ParameterWatch(likelihood, output)
        self._parameters.see_step()

    def see_target(self, output: Tensor, target: Tensor, weight: Tensor | None) -> None:
        """On a device, only the first step of a loop and every hundredth wait for the check."""
        if target.is_cpu:
            self._likelihood.check_values(output, target, weight)
        elif self._checks_devices:
            self._targets(output.shape, target, weight)
            if not output.requires_grad or not self._has_seen_target:
                self.flush()
            self._has_seen_target = True

    def flush(self) -> None:
        self._targets.flush()

    @contextlib.contextmanager
    def trusting_devices(self) -> Iterator[None]:
        """For a caller that checks the targets itself."""
        before, self._checks_devices = self._checks_devices, False
        try:
            yield
        finally:
            self._checks_devices = before

    def _check_target(self, shape: torch.Size, target: Tensor, weight: Tensor | None) -> None:
        self._likelihood.check_values(torch.zeros((), device="cpu").expand(shape), target, weight)


class _ParameterWatch:
    """Refuses a parameter of the likelihood that no optimiser holds, while the model trains."""

    def __init__(self, likelihood: nn.Module, output: Tensor) -> None:
        self._learnt = {name: p for name, p in likelihood.named_parameters() if p.requires_grad}
        self._starts = {name: p.detach().clone() for name, p in self._learnt.items()}
        self._grads: dict[str, Tensor] = {}
        weights = (leaf for leaf in leaves_of(output) if isinstance(leaf, nn.Parameter))
        weight = next(weights, None) if self._learnt else None
        self._weight = None if weight is None else weakref.ref(weight)
        self._steps = 0
        self._version: int | None = None
        self._weight_grad: Callable[[], Tensor | None] = lambda: None

    def see_step(self) -> None:
        if self._weight is None or (weight := self._weight()) is None:
            return
        grads = {name: p.grad for name, p in self._learnt.items() if p.grad is not None}
        self._grads = self._grads or grads
        self._steps += bool(grads) and self._has_stepped(weight)
        if self._steps < _STEPS_FOR_PROOF:
            return
        # An optimiser replaces the gradient, even in steps that leave the value as it is.
        for name, grad in self._grads.items():
            parameter = self._learnt[name]
            is_neglected = parameter.requires_grad and grads.get(name) is grad
            if is_neglected and torch.equal(parameter, self._starts[name].to(parameter)):
                raise InputError(
                    f"the model is training, but no optimiser holds the likelihood's {name}; pass "
                    "ELBOAdam(..., likelihood=likelihood) or Adam(criterion.parameters()), or keep "
                    "it fixed with likelihood.requires_grad_(False)"
                )
        self._weight = None

    def _has_stepped(self, weight: Tensor) -> bool:
        """A fused optimiser counts no write, but `zero_grad` shows its steps too."""
        version, grad = _torch.write_count(weight), weight.grad
        has_stepped = version != self._version or grad is None or grad is not self._weight_grad()
        self._version = version
        if grad is not None:
            self._weight_grad = weakref.ref(grad)
        return has_stepped
