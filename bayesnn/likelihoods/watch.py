"""The checks that a likelihood makes in a training loop, without slowing each step."""

import contextlib
import gc
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.likelihoods.deferred import DeferredCheck
from bayesnn.likelihoods.heads import is_squashed, nodes_behind, require_logits_in_loop
from bayesnn.likelihoods.targets import can_read
from bayesnn.posteriors import Posterior
from bayesnn.posteriors.trained_with import TrainedWith

_STEPS_BETWEEN_CHECKS = 100
# By then, most parameters that are being trained have moved.
_STEPS_BEFORE_LOOKING = 10

# Kept beside the likelihoods, so that no copy or pickle carries one.
_watches: "weakref.WeakKeyDictionary[nn.Module, Watch]" = weakref.WeakKeyDictionary()


def watch_of(likelihood: nn.Module) -> "Watch":
    return _watches.get(likelihood) or _watches.setdefault(likelihood, Watch(likelihood))


def finish_checks() -> None:
    """Check the targets of any loop's last steps."""
    for watch in list(_watches.values()):
        watch.flush()


def restart_watches(posteriors: Collection[Posterior]) -> None:
    """The next step of any loss that has met these posteriors records its kind again."""
    for watch in list(_watches.values()):
        if not watch.posteriors.isdisjoint(posteriors):
            watch.start(list(watch.posteriors), watch.kind)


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
        self.start((), None)

    def start(self, posteriors: Iterable[Posterior], kind: TrainedWith | None) -> None:
        """For a model that is about to train. Its first step records the kind."""
        self.posteriors, self.kind = weakref.WeakSet(posteriors), kind
        self._parameters: _ParameterWatch | None = None
        self._has_seen_target = False

    def see_output(self, output: Tensor) -> None:
        """Its values are read in the first step, and on a CPU whenever its graph gives cause."""
        if not output.requires_grad or not can_read(output):
            return
        is_first, likelihood = self._parameters is None, self._likelihood
        if likelihood.takes_logits and (is_first or (output.is_cpu and is_squashed(output))):
            require_logits_in_loop(output, likelihood)
        if is_first:
            for posterior in self.posteriors:
                posterior.trained_with = self.kind
        self._parameters = self._parameters or _ParameterWatch(likelihood)
        self._parameters.see_step(output)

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
    """Refuses a parameter of the likelihood that no optimiser holds, where one holds the model."""

    def __init__(self, likelihood: nn.Module) -> None:
        self._learnt = {name: p for name, p in likelihood.named_parameters() if p.requires_grad}
        self._starts = {name: p.detach().clone() for name, p in self._learnt.items()}
        self._steps_left = _STEPS_BEFORE_LOOKING

    def see_step(self, output: Tensor) -> None:
        if self._steps_left == 1:
            self._require_held(output)
        self._steps_left -= 1

    def _require_held(self, output: Tensor) -> None:
        for name, parameter in self._learnt.items():
            if parameter.requires_grad and torch.equal(parameter, self._starts[name].to(parameter)):
                held = _held_by_optimizers()
                leaves = (getattr(node, "variable", None) for node in nodes_behind(output))
                if parameter not in held and any(leaf in held for leaf in leaves):
                    raise InputError(
                        f"the model is training, but no optimiser holds the likelihood's {name}; "
                        "use ELBOAdam(..., likelihood=likelihood) or Adam(criterion.parameters()), "
                        "or keep it fixed with likelihood.requires_grad_(False)"
                    )


def _held_by_optimizers() -> set[Tensor]:
    """Torch keeps no list of optimisers. The search is slow, so it is only made on suspicion."""
    optimizers = (own for own in gc.get_objects() if issubclass(type(own), torch.optim.Optimizer))
    groups = (group for own in optimizers for group in getattr(own, "param_groups", ()))
    return {parameter for group in groups for parameter in group["params"]}
