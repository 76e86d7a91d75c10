"""All that training needs to go on from the end of an epoch.

No random state is saved, because each epoch seeds itself from the seed and its own number.
"""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.optimizers.base import laid_out_for
from bayesnn.training.files import (
    TENSORS_MARKER,
    damaged,
    read_tensors,
    replacing,
    require_own,
    under,
    write_tensors,
)

Record = dict[str, float]
HISTORY_MARKER = rb"(\xef\xbb\xbf)?epoch,loss,nll,kl,elbo,"
_FIX = "restore it from a backup, or delete it to start again"


@dataclass
class TrainingState:
    objective: nn.Module
    optimizer: torch.optim.Optimizer
    # What names the optimiser's parameters: the objective, unless a mixture's are stacked.
    stepped: nn.Module
    # The `optimizer` option. Adam's state is the same whether or not it holds the KL.
    optimizer_name: str
    seed: int
    history: list[Record] = field(default_factory=list)
    # The objective's state at the best validation NLL, kept for early stopping.
    best: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        tensors = {f"objective.{name}": t for name, t in self.objective.state_dict().items()}
        tensors |= {f"best.{name}": tensor for name, tensor in self.best.items()}
        for name, parameter in self.stepped.named_parameters():
            for key, tensor in self.optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer.{name}/{key}"] = tensor
        require_own(path, TENSORS_MARKER)
        notes = {"seed": self.seed, "history": self.history, "optimizer": self.optimizer_name}
        write_tensors(path, tensors, notes)

    def restore(self, path: Path) -> None:
        tensors, notes = read_tensors(path, _FIX)
        if not self._is_plausible(tensors, notes):
            raise damaged(path, _FIX)
        if (saved_with := notes.get("optimizer", "adam")) != self.optimizer_name:
            raise InputError(
                f"{path} was saved with optimizer {saved_with!r}; resume with the same one"
            )
        try:
            self.objective.load_state_dict(under("objective.", tensors))
        except RuntimeError:
            raise InputError(
                f"{path} was saved from a different model; resume with the same one"
            ) from None
        for name, parameter in self.stepped.named_parameters():
            for key, saved in under(f"optimizer.{name}/", tensors).items():
                self.optimizer.state[parameter][key] = laid_out_for(parameter, key, saved)
        self.seed, self.history, self.best = (
            notes["seed"],
            notes["history"],
            under("best.", tensors),
        )

    def _is_plausible(self, tensors: dict[str, Tensor], notes: Any) -> bool:
        """What shows damage in a checkpoint that has no checksum."""
        saved = under("objective.", tensors)
        parameters = [saved[name] for name, _ in self.objective.named_parameters() if name in saved]
        return (
            isinstance(notes, dict)
            and isinstance(notes.get("seed"), int)
            and isinstance(notes.get("history"), list)
            and all(parameter.isfinite().all() for parameter in parameters)
            and all(count > 0 for name, count in tensors.items() if name.endswith("/step"))
        )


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
