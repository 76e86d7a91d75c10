"""The checks that a likelihood makes while it scores, arranged so that no step waits for a device.

They refuse impossible targets, an output that is already probabilities, and a learnt noise that no
optimiser holds.
"""

import collections
import contextlib
import gc
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.likelihoods.heads import is_squashed, nodes_behind, require_logits_in_loop
from bayesnn.likelihoods.targets import Target, Weighted, can_read, require_weights
from bayesnn.posteriors import Posterior
from bayesnn.posteriors.trained_with import TrainedWith

_MAX_PENDING_BYTES, _MAX_PENDING_BATCHES = 2**26, 10_000
_STEPS_BETWEEN_CHECKS = 100  # In a user's own loop, which has no end of an epoch to wait for.
_STEPS_BEFORE_OPTIMIZER_CHECK = 10  # By then, most parameters that are being trained have moved.


class Checked(Protocol):
    """What the checks need of a `Likelihood`."""

    takes_logits: ClassVar[bool]

    def check_target(self, output: Tensor, target: Tensor) -> None: ...

    def unmasked(
        self, output: Tensor, target: Weighted
    ) -> Iterator[tuple[Tensor, Tensor | None]]: ...

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...


class _Pending(NamedTuple):
    output_shape: torch.Size
    target: Tensor
    weight: Tensor | None
    may_mask: bool


class TargetCheck:
    """Checks targets on the CPU at once, and queues those on a device until `flush`."""

    def __init__(self, likelihood: Checked, max_pending: int = _MAX_PENDING_BATCHES) -> None:
        self._likelihood, self._max_pending = likelihood, max_pending
        self._pending: list[_Pending] = []
        self._bytes = 0

    def __call__(self, output: Tensor, target: Target, may_mask: bool = False) -> None:
        """Check any number of rows as the user gave them, against a sample batch's `output`.

        With `may_mask`, a plain target that holds NaN passes, as the user's own loss may mask it.
        """
        if not isinstance(target, Weighted):
            self.add(output, target, None, may_mask)
            return
        on_device = Weighted(*(tensor.to(output.device) for tensor in target))
        for values, weight in self._likelihood.unmasked(output, on_device):
            self.add(output, values, weight)

    def add(
        self, output: Tensor, target: Tensor, weight: Tensor | None, may_mask: bool = False
    ) -> None:
        """Check a target that holds valid values wherever it is masked."""
        if target.is_cpu:
            self._check(output, target, weight, may_mask)
            return
        # Copies, because a loader may fill the same tensors again.
        target = target.detach().clone()
        weight = None if weight is None else weight.detach().clone()
        self._pending.append(_Pending(output.shape, target, weight, may_mask))
        self._bytes += target.nbytes + (0 if weight is None else weight.nbytes)
        if len(self._pending) >= self._max_pending or self._bytes >= _MAX_PENDING_BYTES:
            self.flush()

    def flush(self) -> None:
        """Wait for the device, and check what is queued."""
        pending, self._pending, self._bytes = self._pending, [], 0
        copies = _cpu_copies(t for p in pending for t in (p.target, p.weight) if t is not None)
        for shape, target, weight, may_mask in pending:
            output = torch.zeros((), device="cpu").expand(shape)
            weight = None if weight is None else copies[weight]
            self._check(output, copies[target], weight, may_mask)

    def _check(self, output: Tensor, target: Tensor, weight: Tensor | None, may_mask: bool) -> None:
        if weight is not None:
            require_weights("weights", weight)
        if not may_mask or target.isfinite().all():
            self._likelihood.check_target(output, target)


def _cpu_copies(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Each tensor's copy on the CPU, by one transfer for each device and dtype."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    copies = {}
    for group in groups.values():
        joined = torch.cat([tensor.flatten() for tensor in group]).cpu()
        for tensor, part in zip(group, joined.split([t.numel() for t in group]), strict=True):
            copies[tensor] = part.view(tensor.shape)
    return copies


class LoopState:
    """What is known of the training loop that one likelihood is in.

    Attributes:
        posteriors: those of the model that it was last paired with.
        kind: what the loop's first step records on them.
        targets: the check of its targets.
        skips_devices: whether a caller checks the targets that are on a device.
    """

    def __init__(self, likelihood: Checked) -> None:
        self._likelihood: Checked = weakref.proxy(likelihood)
        self._reference = weakref.ref(likelihood)
        self.targets = TargetCheck(self._likelihood, _STEPS_BETWEEN_CHECKS)
        self.skips_devices = False
        self.start((), None)

    def start(self, posteriors: Iterable[Posterior], kind: TrainedWith | None) -> None:
        """Begin a loop, for a model that is about to train."""
        self.posteriors, self.kind = weakref.WeakSet(posteriors), kind
        self._num_steps, self._has_checked_target = 0, False
        self._initial_values: dict[str, Tensor] = {}

    def check_step(self, output: Tensor) -> None:
        """Read the values in the first step, and on a CPU whenever the graph looks suspicious."""
        likelihood, is_first = self._likelihood, not self._num_steps
        if likelihood.takes_logits and (is_first or (output.is_cpu and is_squashed(output))):
            require_logits_in_loop(output, getattr(likelihood, "class_dim", -1))
        if is_first:
            for posterior in self.posteriors:
                posterior.trained_with, posterior.slot.likelihood = self.kind, self._reference()
            learnt = (pair for pair in likelihood.named_parameters() if pair[1].requires_grad)
            self._initial_values = {name: value.detach().clone() for name, value in learnt}
        if self._num_steps + 1 == _STEPS_BEFORE_OPTIMIZER_CHECK:
            self._require_optimizer(output)
        self._num_steps += 1

    def check_target(self, output: Tensor, target: Tensor, weight: Tensor | None) -> None:
        """On a device, only the first step of a loop and every hundredth wait for the check."""
        if target.is_cpu:
            self.targets.add(output, target, weight)
        elif not self.skips_devices:
            self.targets.add(output, target, weight)
            if not output.requires_grad or not self._has_checked_target:
                self.targets.flush()
            self._has_checked_target = True

    def _require_optimizer(self, output: Tensor) -> None:
        """Refuse a parameter of the likelihood that no optimiser holds, if one holds the model."""
        for name, parameter in self._likelihood.named_parameters():
            initial = self._initial_values.get(name) if parameter.requires_grad else None
            if initial is None or not torch.equal(parameter, initial.to(parameter)):
                continue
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
    optimizers = (obj for obj in gc.get_objects() if issubclass(type(obj), torch.optim.Optimizer))
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {parameter for group in groups for parameter in group["params"]}


# The states are kept outside the likelihoods, so that no copy or pickle carries one.
_states: "weakref.WeakKeyDictionary[Checked, LoopState]" = weakref.WeakKeyDictionary()


def loop_state(likelihood: Checked) -> LoopState:
    return _states.get(likelihood) or _states.setdefault(likelihood, LoopState(likelihood))


def check_scoring(
    likelihood: Checked, output: Tensor, target: Tensor | None = None, weight: Tensor | None = None
) -> None:
    """Make every check of an output and its target, unless their values cannot be read now."""
    if not can_read(output if target is None else target):
        return
    if output.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    state = loop_state(likelihood)
    if output.requires_grad and can_read(output):
        state.check_step(output)
    if target is not None:
        state.check_target(output, target, weight)


@contextlib.contextmanager
def targets_checked_by_caller(likelihood: Checked) -> Iterator[TargetCheck]:
    """Hand the check to a loop that makes it outside its step. Scoring then queues nothing."""
    state = loop_state(likelihood)
    before, state.skips_devices = state.skips_devices, True
    try:
        yield TargetCheck(likelihood)
    finally:
        state.skips_devices = before


def flush_target_checks() -> None:
    """Check the targets of any loop's last steps."""
    for state in list(_states.values()):
        state.targets.flush()


def restart_loops(posteriors: Collection[Posterior]) -> None:
    """Make the next step of any loss that was paired with these posteriors record its kind."""
    for state in list(_states.values()):
        if not state.posteriors.isdisjoint(posteriors):
            state.start(list(state.posteriors), state.kind)
