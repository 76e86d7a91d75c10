"""The learning rate over time: the built-in decay, or the user's scheduler."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from bayesnn.errors import InputError

SchedulerFactory = Callable[[Optimizer], Any]


class Schedule:
    """A constant rate. The trainer tells it of each step and each epoch."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def before_step(self, share_done: float) -> None:
        pass

    def after_step(self) -> None:
        pass

    def after_epoch(self, val_nll: float | None) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class CosineSchedule(Schedule):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._peaks = [float(group["lr"]) for group in optimizer.param_groups]

    def before_step(self, share_done: float) -> None:
        decay = (1 + math.cos(math.pi * share_done)) / 2
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * decay


class OwnSchedule(Schedule):
    """The user's scheduler. One that waits for a plateau gets each validation's NLL."""

    def __init__(
        self, optimizer: Optimizer, factory: SchedulerFactory, every: str, has_validation: bool
    ) -> None:
        super().__init__(optimizer)
        self.scheduler = factory(optimizer)
        if getattr(self.scheduler, "optimizer", None) is not optimizer:
            raise InputError(
                "scheduler must return a scheduler of the optimiser that it is given, as "
                "lambda optimizer: StepLR(optimizer, 100) does"
            )
        self._every = "validation" if isinstance(self.scheduler, ReduceLROnPlateau) else every
        if self._every == "validation" and not has_validation:
            raise InputError("ReduceLROnPlateau watches the validation NLL; pass val_data")

    def after_step(self) -> None:
        if self._every == "step":
            self.scheduler.step()

    def after_epoch(self, val_nll: float | None) -> None:
        if self._every == "epoch":
            self.scheduler.step()
        elif self._every == "validation" and val_nll is not None:
            self.scheduler.step(val_nll)

    def state_dict(self) -> dict[str, Any]:
        return {"kind": type(self.scheduler).__name__, "state": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state["state"])
