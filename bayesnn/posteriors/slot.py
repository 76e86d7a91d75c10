"""What a posterior carries but never saves: the draw in force, and whether its KL is in use."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bayesnn import _torch, kernels

_SPANS_KEPT = 64


class Hold(NamedTuple):
    """What `rsample` gives in place of a fresh draw: the mean, one noise's draw, or set weights."""

    kind: Literal["mean", "noise", "weights"]
    value: kernels.Noise | None = None
    # The `OneDrawPerCall` that made it, if it lasts for only one call of a model.
    owner: object = None

    @property
    def noise(self) -> Tensor | None:
        is_noise = self.kind == "noise" and self.value is not None
        return kernels.noise_values(self.value) if is_noise else None  # type: ignore[arg-type]


class HoldHistory:
    """Which hold was in force on a posterior over each recent span of autograd's nodes.

    Activation checkpointing repeats a forward pass during backward. Under a different hold, it
    would silently give wrong gradients.
    """

    def __init__(self) -> None:
        self._spans: deque[tuple[int, object]] = deque(maxlen=_SPANS_KEPT)
        self._is_set_in_backward = False

    def record(self, hold: Hold | None) -> None:
        in_backward = _torch.running_node_number() is not None
        self._is_set_in_backward = in_backward and hold is not None
        if not in_backward and torch.is_grad_enabled():
            start, spans = _torch.next_node_number(), self._spans
            while spans and spans[-1][0] >= start:
                spans.pop()
            spans.append((start, _identity(hold)))

    def require_same_as_forward(self, hold: Hold | None) -> None:
        number = _torch.running_node_number() if self._spans else None
        # A hold made in backward is one that the repeated code, or a converted model, restored.
        if number is None or self._is_set_in_backward:
            return
        in_forward = next((held for start, held in reversed(self._spans) if start <= number), None)
        if in_forward not in (None, _identity(hold)):
            raise RuntimeError(
                "activation checkpointing is repeating a forward pass whose draw is no longer "
                "held, which would give wrong gradients; call backward() inside the same "
                "`with fixed_sample(model)` or `with posterior_mean(model)` as the forward"
            )


def _identity(hold: Hold | None) -> object:
    """A key that tells holds apart without keeping their noise alive."""
    return None if hold is None else (hold.kind, id(hold.value))


class HoldSlot:
    """The passing state of a `Posterior` or a `Mixture`. A copy of the module gets an empty one.

    It cannot be buffers, which DDP would overwrite with rank 0's noise, nor the module's own
    attributes, which torch.export forbids to change.
    """

    history: HoldHistory | None = None
    # The component that every call of a `Mixture` runs.
    component: int | None = None
    # Whether a differentiable KL or an optimiser that adds the KL has included the posterior.
    has_met_a_kl = False
    kl_witness: weakref.ref[Tensor] | None = None
    # The likelihood that last trained the posterior, for `save` to store with it.
    likelihood: object = None
    # For a training loop in which no object of ours lasts but the model.
    heap: kernels.HeapReserve | None = None

    def __init__(self) -> None:
        self.hold: Hold | None = None

    def set(self, hold: Hold | None) -> None:
        self.hold = hold
        if not torch.compiler.is_compiling():
            self.history = self.history or HoldHistory()
            self.history.record(hold)


class KLWatch:
    """Lets an optimiser that adds the KL notice a KL in the loss too.

    While the watch lives, `watched` adds a zero, the witness, to these posteriors' KLs. Its
    gradient is the KL's weight in the loss.
    """

    def __init__(self, slots: Sequence[HoldSlot], device: torch.device) -> None:
        new = torch.zeros((), device=device, requires_grad=True)
        self._witnesses: set[Tensor] = set()
        for slot in slots:
            shared = slot.kl_witness() if slot.kl_witness else None  # Another watch's.
            witness = new if shared is None else shared
            slot.kl_witness, slot.has_met_a_kl = weakref.ref(witness), True
            self._witnesses.add(witness)
        self.reset()

    def has_seen_kl(self) -> bool:
        # A compiled function gives zeros to an output that no loss used.
        return any(witness.grad is not None and witness.grad != 0 for witness in self._witnesses)

    def reset(self) -> None:
        for witness in self._witnesses:
            witness.grad = None


def watched(kl: Tensor, slots: Sequence[HoldSlot]) -> Tensor:
    """`kl`, marked so that its use in a loss shows on the slots and to any `KLWatch`."""
    if kl.requires_grad and not torch.compiler.is_exporting():
        for slot in slots:
            slot.has_met_a_kl = True
    witnesses = [slot.kl_witness() for slot in slots if slot.kl_witness is not None]
    for witness in {id(each): each for each in witnesses if each is not None}.values():
        kl = kl + witness.to(kl.device)
    return kl
