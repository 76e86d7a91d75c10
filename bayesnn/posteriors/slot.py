"""The place on a posterior where `bayesnn.sampling` says which draw is in force."""

from typing import Any


class HoldSlot:
    """A posterior's `Hold` and `HoldHistory`, which `sampling.holds` defines and sets.

    It is no buffer, which DDP would overwrite with rank 0's noise, and its fields are not the
    module's own attributes, which torch.export forbids to change.
    """

    history: Any = None
    # A weak reference to a tensor by which an optimiser that holds the KL sees it used again.
    kl_witness: Any = None

    def __init__(self) -> None:
        self.hold: Any = None
