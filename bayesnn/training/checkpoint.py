"""A trainer's folder: the history, and all that training needs to go on from the end of an epoch.

No random state is saved, because each epoch seeds itself from the seed and its own number.
"""

import csv
import io
import pickle
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesnn._torch import tree_map_only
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
from bayesnn.saving import form
from bayesnn.saving.legacy import training as legacy
from bayesnn.training.optimizer import Schedule

HISTORY_FILE = "history.csv"
HISTORY_MARKER = rb"(\xef\xbb\xbf)?epoch,loss,nll,kl,elbo,"
Record = dict[str, float]
Tensors = dict[str, Tensor]
Notes = dict[str, Any]

_FIX = "restore it from a backup, or delete it to start again"
# The key of the state of a custom optimiser or scheduler, which may be of any form.
_PACKED = "optimizer_and_scheduler"


@dataclass
class TrainingState:
    """What changes as training goes on.

    Attributes:
        trained: a module that holds the caller's `model` and `likelihood`.
        optimizer_name: the `optimizer` option, or the class of a custom one. Adam's state is the
            same whether or not it adds the KL.
        batched: the parameters of `trained` that each of a batched stack's parameters holds. The
            optimiser's state is saved under their names, so a checkpoint does not show batching.
        best: the state of `trained` at the best validation NLL, kept for early stopping.
        settles_noise: false for a run that began without that, so that it ends as it would have.
    """

    trained: nn.Module
    schedule: Schedule
    optimizer_name: str
    is_custom_optimizer: bool
    batched: Mapping[Tensor, Sequence[Tensor]]
    seed: int
    history: list[Record] = field(default_factory=list)
    best: Tensors = field(default_factory=dict)
    settles_noise: bool = True

    def __post_init__(self) -> None:
        self._optimizer, self._scheduler = self.schedule.optimizer, self.schedule.scheduler
        self._first_lrs = [str(group.get("lr")) for group in self._optimizer.param_groups]
        # Frozen parameters that a checkpoint leaves out, for as long as they stay as they are.
        self._left_out: form.LeftOut = {}

    def keep_as_best(self) -> None:
        self.best = self.copy_of_weights()

    def copy_of_weights(self) -> Tensors:
        return {k: v.to("cpu", copy=True) for k, v in self.trained.state_dict().items()}

    def save(self, path: Path) -> None:
        tensors, notes = self._model_state()
        tensors |= self._optimizer_state()
        notes |= {"seed": self.seed, "history": self.history, "lrs": self._first_lrs}
        notes["settles_noise"] = self.settles_noise
        require_own(path, TENSORS_MARKER)
        write_tensors(path, tensors, notes | self._kinds())

    def restore(self, path: Path) -> None:
        tensors, notes = read_tensors(path, _FIX)
        tensors = legacy.renamed_checkpoint(tensors, self.trained.get_submodule("model"))
        if not self._is_plausible(tensors, notes):
            raise damaged(path, _FIX)
        notes = legacy.DEFAULT_NOTES | notes
        for part, kind in self._kinds().items():
            if notes[part] != kind:
                raise InputError(
                    f"{path} was saved with {part} {notes[part]!r}; resume with the same one"
                )
        # The cosine decay starts from the new rate; any other rate is in the restored state.
        if _PACKED in tensors and not self.schedule.sets_rates:
            self._warn_of_new_rate(path, notes.get("lrs", self._first_lrs))
        self._load_model_state(tensors, notes, path)
        self._load_optimizer_state(tensors)
        self.seed, self.history = notes["seed"], notes["history"]
        self.settles_noise = notes.get("settles_noise", False)

    def _kinds(self) -> dict[str, str | None]:
        scheduler = None if self._scheduler is None else type(self._scheduler).__name__
        return {"optimizer": self.optimizer_name, "scheduler": scheduler}

    def _is_plausible(self, tensors: Tensors, notes: object) -> bool:
        """False where a checkpoint that has no checksum shows damage."""
        state = under(form.PREFIX, tensors)
        parameters = [state[name] for name, _ in self.trained.named_parameters() if name in state]
        return (
            isinstance(notes, dict)
            and isinstance(notes.get("seed"), int)
            and isinstance(notes.get("history"), list)
            and all(parameter.isfinite().all() for parameter in parameters)
            and all(count > 0 for name, count in tensors.items() if name.endswith("/step"))
        )

    def _warn_of_new_rate(self, path: Path, saved_lrs: list[str]) -> None:
        if saved_lrs != self._first_lrs:
            warnings.warn(
                f"{path} began with lr {', '.join(saved_lrs)}, and goes on from there; for another "
                "rate, load() the model and train it into a new folder",
                stacklevel=5,
            )
        self._first_lrs = saved_lrs

    # The model and the likelihood, in the form that `load` opens.

    def leave_out_frozen(self, save_frozen: bool | None) -> None:
        """Choose the frozen parameters that checkpoints omit: by default, a pretrained model's."""
        model = self.trained.get_submodule("model")
        if save_frozen is None:
            frozen = form.frozen_backbone(model)
        else:
            plain = () if save_frozen else form.plain_parameters(model)
            frozen = {parameter for parameter in plain if not parameter.requires_grad}
        self._left_out = form.checksums_of(self.trained, frozen)

    def _model_state(self) -> tuple[Tensors, Notes]:
        trained = self.trained
        frozen = {trained.get_parameter(name) for name in self._left_out}
        self._left_out = dict(self._left_out.items() & form.checksums_of(trained, frozen).items())
        tensors = {
            prefix + name: tensor
            for prefix, state in ((form.PREFIX, trained.state_dict()), ("best.", self.best))
            for name, tensor in state.items()
            if name not in self._left_out
        }
        model, likelihood = map(trained.get_submodule, ("model", "likelihood"))
        return tensors, form.notes_on(model, likelihood, self._left_out)

    def _load_model_state(self, tensors: Tensors, notes: Notes, path: Path) -> None:
        left_out = notes.get("left_out", {})
        backbone = form.completed(self.trained, {}, left_out, path)
        form.load_into(self.trained, backbone | under(form.PREFIX, tensors), path)
        self._left_out = dict(self._left_out.items() & left_out.items())
        self.best = under("best.", tensors)
        if self.best:
            self.best |= {name: t.to("cpu", copy=True) for name, t in backbone.items()}

    # The optimiser and the scheduler.

    def _names(self) -> dict[Tensor, list[str]]:
        """For each of the optimiser's parameters, the names of those that it stands for."""
        name_of: dict[Tensor, str] = {p: name for name, p in self.trained.named_parameters()}
        stepped = (p for group in self._optimizer.param_groups for p in group["params"])
        return {p: [name_of[part] for part in self.batched.get(p, [p])] for p in stepped}

    def _optimizer_state(self) -> Tensors:
        scheduler = {} if self._scheduler is None else {"state": self._scheduler.state_dict()}
        if self.is_custom_optimizer:
            return {_PACKED: _packed([self._optimizer.state_dict(), scheduler])}
        tensors = {}
        for parameter, names in self._names().items():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                is_batched = parameter in self.batched and value.ndim > 0
                for index, name in enumerate(names):
                    tensors[f"optimizer.{name}/{key}"] = value[index] if is_batched else value
        if scheduler:  # It has changed the groups' rates.
            groups = [group | {"params": ()} for group in self._optimizer.param_groups]
            tensors[_PACKED] = _packed([{"param_groups": groups}, scheduler])
        return tensors

    def _load_optimizer_state(self, tensors: Tensors) -> None:
        states: list[Notes] = _unpacked(tensors[_PACKED]) if _PACKED in tensors else [{}, {}]
        optimizer, scheduler = states
        if self.is_custom_optimizer:
            self._optimizer.load_state_dict(optimizer)
        else:
            names = self._names()
            if optimizer:
                tensors = tensors | legacy.state_by_name(optimizer, names.values(), self.trained)
                groups = zip(self._optimizer.param_groups, optimizer["param_groups"], strict=True)
                for group, saved_group in groups:
                    group.update(saved_group | {"params": group["params"]})
            for parameter in names:
                self._load_parameter_state(parameter, names[parameter], tensors)
        if scheduler:
            self._scheduler.load_state_dict(scheduler["state"])

    def _load_parameter_state(self, parameter: Tensor, names: list[str], tensors: Tensors) -> None:
        states = [under(f"optimizer.{name}/", tensors) for name in names]
        for key, value in states[0].items() if all(states) else ():
            if parameter in self.batched and value.ndim > 0:
                value = torch.stack([state[key] for state in states])
            self._optimizer.state[parameter][key] = laid_out_for(parameter, key, value)


def _packed(state: object) -> Tensor:
    """Plain values and tensors, as bytes."""
    file = io.BytesIO()
    torch.save(tree_map_only(np.generic, np.generic.item, state), file)
    packed = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    _unpacked(packed)  # Fail now, and not when the user comes to resume.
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


def write_history(path: Path, history: Sequence[Record]) -> None:
    """Write one CSV row for each epoch."""
    require_own(path, HISTORY_MARKER)
    with replacing(path) as scratch, scratch.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in history for key in row}))
        writer.writeheader()
        writer.writerows(history)
