"""What a posterior can hold in place of a fresh draw, and a guard against letting go too soon."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from bayesnn import _torch, kernels
from bayesnn.kernels.prepared import PreparedNoise
from bayesnn.posteriors import Posterior

_SPANS_KEPT = 64


class Hold(NamedTuple):
    """What a posterior gives in place of a fresh draw: its mean, one noise, or fixed weights."""

    kind: Literal["mean", "noise", "weights"]
    tensor: Any = None
    # Set where the hold lasts for one call of a model: the hook that made it.
    call: object = None

    @property
    def noise(self) -> Tensor | None:
        if isinstance(self.tensor, PreparedNoise):
            return self.tensor.values()
        return self.tensor if self.kind == "noise" else None

    def weights(self, posterior: Posterior) -> Tensor:
        if isinstance(self.tensor, PreparedNoise):  # Only a plain mean-field posterior has one.
            mean = posterior.mean
            return kernels.draw(mean, posterior.log_std, self.tensor).to(mean.dtype)  # type: ignore[arg-type]
        if self.kind == "noise":
            return posterior.draw(self.tensor)
        # A DataParallel replica is on another device than the weights that it was given.
        return posterior.mean if self.kind == "mean" else self.tensor.to(posterior.mean.device)


Holds = Sequence[tuple[Posterior, Hold | None]]


@contextmanager
def holding(holds: Holds) -> Iterator[None]:
    """Put each hold in force for the block, then restore the one before it."""
    previous = [(posterior, posterior.hold) for posterior, _ in holds]
    set_holds(holds)
    try:
        yield
    finally:
        set_holds(previous)


def set_holds(holds: Holds) -> None:
    is_recorded = not torch.compiler.is_compiling()
    for posterior, hold in holds:
        slot = posterior.slot
        slot.hold = hold
        if is_recorded:
            slot.history = slot.history or HoldHistory()
            slot.history.record(hold)


def held_noise(posterior: Posterior, call: object = None) -> Hold:
    """A hold of one fresh draw, through which gradients reach the posterior."""
    return Hold("noise", posterior.noise(), call)


def is_free(posterior: Posterior) -> bool:
    """Whether no enclosing `with` block has decided the posterior's draw."""
    return posterior.hold is None or posterior.hold.call is not None


class HoldHistory:
    """Which hold was in force on a posterior over each recent span of autograd's nodes.

    Activation checkpointing repeats a forward pass during backward. Under another hold than the
    first time, it would give wrong gradients without a sign.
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
        was = next((held for start, held in reversed(self._spans) if start <= number), None)
        if was not in (None, _identity(hold)):
            raise RuntimeError(
                "activation checkpointing is repeating a forward pass whose draw is no longer "
                "held, which would give wrong gradients; call backward() inside the same "
                "`with fixed_sample(model)` or `with posterior_mean(model)` as the forward"
            )


def _identity(hold: Hold | None) -> object:
    """Tells holds apart without keeping their noise alive."""
    return None if hold is None else (hold.kind, id(hold.tensor))
