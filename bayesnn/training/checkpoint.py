"""All that training needs to go on from the end of an epoch.

No random state is saved, because each epoch seeds itself from the seed and its own number.
"""

import csv
import io
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesnn._torch import tree_map_only
from bayesnn.elbo import Objective
from bayesnn.errors import InputError
from bayesnn.files import (
    TENSORS_MARKER,
    damaged,
    read_tensors,
    replacing,
    require_own,
    under,
    write_tensors,
)
from bayesnn.optimizers.base import laid_out_for
from bayesnn.saving import saved
from bayesnn.training.schedule import CosineSchedule, Schedule

Record = dict[str, float]
HISTORY_MARKER = rb"(\xef\xbb\xbf)?epoch,loss,nll,kl,elbo,"
_FIX = "restore it from a backup, or delete it to start again"
_USERS = "optimizer_and_scheduler"


@dataclass
class TrainingState:
    objective: Objective
    schedule: Schedule
    # What names the optimiser's parameters: the objective, unless a mixture's are stacked.
    stepped: nn.Module
    # The `optimizer` option, or the class of the user's own. Adam's state is the same whether or
    # not it holds the KL.
    optimizer_name: str
    seed: int
    # Whether the optimiser or the scheduler is the user's, whose state may be of any form.
    is_users: bool = False
    # Frozen parameters that a checkpoint leaves out, for as long as they stay as they are.
    left_out: saved.LeftOut = field(default_factory=dict)
    history: list[Record] = field(default_factory=list)
    # The objective's state at the best validation NLL, kept for early stopping.
    best: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._first_lrs = [str(group.get("lr")) for group in self.optimizer.param_groups]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.schedule.optimizer

    def save(self, path: Path) -> None:
        objective = self.objective
        frozen = {objective.get_parameter(name) for name in self.left_out}
        self.left_out = dict(self.left_out.items() & saved.checksums_of(objective, frozen).items())
        tensors = self._optimizer_tensors()
        for prefix, state in (saved.PREFIX, objective.state_dict()), ("best.", self.best):
            tensors |= {prefix + name: t for name, t in state.items() if name not in self.left_out}
        require_own(path, TENSORS_MARKER)
        notes = {"seed": self.seed, "history": self.history, "optimizer": self.optimizer_name}
        notes |= {"scheduler": self.schedule.state_dict().get("kind"), "lrs": self._first_lrs}
        notes |= saved.notes_on(objective.model, objective.likelihood, self.left_out)
        write_tensors(path, tensors, notes)

    def restore(self, path: Path) -> None:
        tensors, notes = read_tensors(path, _FIX)
        if not self._is_plausible(tensors, notes):
            raise damaged(path, _FIX)
        kinds = {
            "optimizer": (notes.get("optimizer", "adam"), self.optimizer_name),
            "scheduler": (notes.get("scheduler"), self.schedule.state_dict().get("kind")),
        }
        for part, (was, now) in kinds.items():
            if was != now:
                raise InputError(f"{path} was saved with {part} {was!r}; resume with the same one")
        # Our own decay starts from the new rate; any other is in the state that is restored.
        if self.is_users and not isinstance(self.schedule, CosineSchedule):
            self._warn_of_new_rate(path, notes.get("lrs", self._first_lrs))
        left_out = notes.get("left_out", {})
        backbone = saved.completed(self.objective, {}, left_out, path)
        saved.load_into(self.objective, backbone | under(saved.PREFIX, tensors), path)
        self._restore_optimizer(tensors)
        self.left_out = dict(self.left_out.items() & left_out.items())
        self.seed, self.history, self.best = (
            notes["seed"],
            notes["history"],
            under("best.", tensors),
        )
        if self.best:
            self.best |= {name: t.to("cpu", copy=True) for name, t in backbone.items()}

    def _warn_of_new_rate(self, path: Path, saved_lrs: list[str]) -> None:
        if saved_lrs != self._first_lrs:
            warnings.warn(
                f"{path} began with lr {', '.join(saved_lrs)}, and goes on from there; for another "
                "rate, load() the model and train it into a new folder",
                stacklevel=6,
            )
        self._first_lrs = saved_lrs

    def _optimizer_tensors(self) -> dict[str, Tensor]:
        if self.is_users:
            return {_USERS: _packed([self.optimizer.state_dict(), self.schedule.state_dict()])}
        return {
            f"optimizer.{name}/{key}": tensor
            for name, parameter in self.stepped.named_parameters()
            for key, tensor in self.optimizer.state.get(parameter, {}).items()
        }

    def _restore_optimizer(self, tensors: dict[str, Tensor]) -> None:
        if _USERS in tensors:
            optimizer, schedule = _unpacked(tensors[_USERS])
            self.optimizer.load_state_dict(optimizer)
            self.schedule.load_state_dict(schedule)
        for name, parameter in self.stepped.named_parameters():
            for key, tensor in under(f"optimizer.{name}/", tensors).items():
                self.optimizer.state[parameter][key] = laid_out_for(parameter, key, tensor)

    def _is_plausible(self, tensors: dict[str, Tensor], notes: Any) -> bool:
        """What shows damage in a checkpoint that has no checksum."""
        state = under(saved.PREFIX, tensors)
        parameters = [state[name] for name, _ in self.objective.named_parameters() if name in state]
        return (
            isinstance(notes, dict)
            and isinstance(notes.get("seed"), int)
            and isinstance(notes.get("history"), list)
            and all(parameter.isfinite().all() for parameter in parameters)
            and all(count > 0 for name, count in tensors.items() if name.endswith("/step"))
        )


def _packed(state: Any) -> Tensor:
    """Plain values and tensors, as bytes."""
    file = io.BytesIO()
    torch.save(tree_map_only(np.generic, np.generic.item, state), file)
    packed = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    _unpacked(packed)  # Now, and not when the user comes to resume.
    return packed


def _unpacked(packed: Tensor) -> Any:
    try:
        return torch.load(io.BytesIO(packed.numpy().data), "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            "the optimiser's or the scheduler's state holds objects that would run code on "
            "loading; make its state_dict() give tensors and plain values alone"
        ) from None


def epochs_done(checkpoint: Path) -> int:
    _, notes = read_tensors(checkpoint, _FIX)
    try:
        return len(notes["history"])
    except (KeyError, TypeError):
        raise damaged(checkpoint, _FIX) from None


def require_own_history(path: Path) -> None:
    require_own(path, HISTORY_MARKER)


def write_history(path: Path, history: Sequence[Record]) -> None:
    """Write one CSV row for each epoch."""
    require_own_history(path)
    with replacing(path) as scratch, scratch.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in history for key in row}))
        writer.writeheader()
        writer.writerows(history)
