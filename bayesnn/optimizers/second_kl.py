"""Noticing a KL in the loss, which an optimiser that holds the KL would count again."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from bayesnn.posteriors import Posterior


class SecondKLWatch:
    """While this lives, the posteriors' KL adds a zero, whose gradient is its weight in a loss."""

    def __init__(self, posteriors: Sequence[Posterior]) -> None:
        own = torch.zeros((), device=posteriors[0].mean.device, requires_grad=True)
        self._witnesses: set[Tensor] = set()
        for posterior in posteriors:
            shared = posterior.slot.kl_witness and posterior.slot.kl_witness()
            witness = own if shared is None else shared  # Another optimiser may be watching too.
            posterior.slot.kl_witness = weakref.ref(witness)
            posterior.slot.has_met_a_kl = True
            self._witnesses.add(witness)
        self.forget()

    def has_seen_one(self) -> bool:
        # A compiled function gives zeros to an output that no loss used.
        return any(witness.grad is not None and witness.grad != 0 for witness in self._witnesses)

    def forget(self) -> None:
        for witness in self._witnesses:
            witness.grad = None
