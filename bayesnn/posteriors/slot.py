"""The place on a posterior where `bayesnn.sampling` says which draw is in force."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class HoldSlot:
    """A posterior's `Hold` and `HoldHistory`, which `sampling.holds` defines and sets.

    It is no buffer, which DDP would overwrite with rank 0's noise, and its fields are not the
    module's own attributes, which torch.export forbids to change.
    """

    history: Any = None
    heap: Any = None
    # A weak reference to a tensor by which an optimiser that holds the KL sees it used again.
    kl_witness: Any = None
    # Whether anything has been able to train it by its KL.
    has_met_a_kl = False

    def __init__(self) -> None:
        self.hold: Any = None


def witnessed(kl: Tensor, posteriors: Sequence[Any]) -> Tensor:
    """`kl`, plus a zero for each optimiser that holds it, which shows there if it is in a loss."""
    slots = [posterior.slot for posterior in posteriors if hasattr(posterior, "slot")]
    if kl.requires_grad and not torch.compiler.is_exporting():
        for slot in slots:
            slot.has_met_a_kl = True
    found = [slot.kl_witness() for slot in slots if slot.kl_witness is not None]
    for witness in {id(witness): witness for witness in found if witness is not None}.values():
        kl = kl + witness.to(kl.device)
    return kl
