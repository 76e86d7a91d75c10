"""One run of `fit`, and whether it overfitted, by a few cheap scores of validation rows."""

import copy
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnn import environment as env
from bayesnn.convert.model import copy_of
from bayesnn.files import (
    CHECKPOINT_FILE,
    TENSORS_MARKER,
    read_tensors,
    require_own,
    under,
    write_tensors,
)
from bayesnn.likelihoods import Likelihood
from bayesnn.predicting.batches import Data, aligned_after_prompt
from bayesnn.predicting.sample import Sample
from bayesnn.sampling.calls import call_model, device_of
from bayesnn.sampling.evaluating import evaluating
from bayesnn.sampling.modes import posterior_mean
from bayesnn.training.checkpoint import Record
from bayesnn.training.trainer import Trainer

_EARLY_FILE = "early.safetensors"
_EARLY_SHARES = 0.05, 0.15, 0.4
_MAX_ROWS, _MAX_VALUES = 1024, 2**23
_TEMPERATURES = [1.2**power for power in range(-3, 10)]
_MIN_FALL = 0.01  # Of the training NLL, in nats per example.


class Check(NamedTuple):
    """The NLL of each validation example after an epoch."""

    epoch: int
    nlls: Tensor

    @property
    def nll(self) -> float:
        return self.nlls.mean().item()

    def is_clearly_better(self, other: "Check") -> bool:
        """By more than the standard error of the difference."""
        if self.nlls.shape != other.nlls.shape:
            return self.nll < other.nll
        gains = other.nlls - self.nlls
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))


class Checks:
    """A `Trainer`'s callback, which keeps the best of a few early epochs.

    A network grows overconfident long before it gets worse, and calibration mends that. So the
    scores are those of the mean weights at the best temperature, or with the noise that the
    likelihood has now.

    Attributes:
        early: the best so far.
        nlls: the mean of each check, by its epoch.
    """

    def __init__(
        self, model: nn.Module, likelihood: Likelihood, val_data: Data, epochs: int
    ) -> None:
        self.early: Check | None = None
        self.nlls: dict[float, float] = {}
        self._early_state: dict[str, Any] = {}
        self._fitted, self._scoring = nn.ModuleList([model, likelihood]), copy_of(likelihood)
        self._rows = Sample(model, val_data, _MAX_ROWS, likelihood)
        self._epochs = {math.ceil(share * epochs) for share in _EARLY_SHARES} - {epochs}

    def __call__(self, record: Record) -> None:
        if record["epoch"] in self._epochs:
            check = self.now(int(record["epoch"]))
            if self.early is None or check.nll < self.early.nll:
                self.early, self._early_state = check, copy.deepcopy(self._fitted.state_dict())

    def save(self, folder: Path) -> None:
        """Keep the checks beside the checkpoint, so that a resumed run chooses alike."""
        if self.early is not None and env.rank() == 0:
            tensors = {f"state.{name}": tensor for name, tensor in self._early_state.items()}
            notes = {"epoch": self.early.epoch, "nlls": list(self.nlls.items())}
            require_own(folder / _EARLY_FILE, TENSORS_MARKER)
            write_tensors(folder / _EARLY_FILE, tensors | {"nlls": self.early.nlls}, notes)

    def restore(self, folder: Path) -> None:
        if (folder / _EARLY_FILE).exists() and (folder / CHECKPOINT_FILE).exists():
            tensors, notes = read_tensors(folder / _EARLY_FILE, "delete it")
            self.early, self.nlls = Check(notes["epoch"], tensors["nlls"]), dict(notes["nlls"])
            self._early_state = under("state.", tensors)

    def return_to_early(self) -> None:
        self._fitted.load_state_dict(self._early_state)

    def now(self, epoch: int) -> Check:
        model, likelihood = self._fitted[0], self._scoring
        temperatures = _TEMPERATURES if likelihood.takes_logits else [1]
        parts, size = [], 0
        with env.seeded(0, device_of(model)), evaluating(model), posterior_mean(model):
            for inputs, labels in self._rows:
                output = call_model(model, inputs)
                output, target = aligned_after_prompt(model, likelihood, output, labels)
                scores = [-likelihood.log_prob(output / t, target) for t in temperatures]
                parts.append(torch.stack(scores).cpu())
                if (size := size + output.numel()) > _MAX_VALUES:
                    break
        nlls = torch.cat(parts, 1)
        check = Check(epoch, env.from_first_rank(nlls[nlls.mean(1).argmin()]))
        self.nlls[epoch] = check.nll
        return check


class Attempt(NamedTuple):
    """A finished run. `kept` is of the weights that its model now has."""

    trainer: Trainer
    history: list[Record]
    kept: Check
    has_overfitted: bool


def attempt(
    model: nn.Module,
    likelihood: Likelihood,
    data: Data,
    val_data: Data,
    num_data: int,
    resume: bool,
    options: dict[str, Any],
) -> Attempt:
    """Train in place. The model ends at the last epoch, unless an early one was clearly better."""
    checks = Checks(model, likelihood, val_data, options["epochs"])
    folder = None if options.get("out") is None else Path(options["out"])
    if resume and folder is not None:
        checks.restore(folder)

    def after_epoch(record: Record) -> None:
        checks(record)
        if folder is not None and record["epoch"] in checks.nlls:
            checks.save(folder)
        if options.get("callback") is not None:
            options["callback"](record)

    with_checks: dict[str, Any] = options | {"callback": after_epoch}
    trainer = Trainer(model, likelihood, **with_checks)
    history = trainer.fit(data, val_data, resume=resume, num_data=num_data)
    early, kept = checks.early, checks.now(len(history))
    if likelihood.takes_logits:  # The trainer's own scores are of single draws, and uncalibrated.
        history = [_with_val_nll(record, checks.nlls.get(record["epoch"])) for record in history]
    if early is None or early.nll >= kept.nll:
        return Attempt(trainer, history, kept, has_overfitted=False)
    if early.is_clearly_better(kept):
        checks.return_to_early()
        kept = early
    # A run that is no better on the training rows has not overfitted: it is stuck, or diverged.
    has_overfitted = history[-1]["nll"] < history[early.epoch - 1]["nll"] - _MIN_FALL
    return Attempt(trainer, history, kept, has_overfitted)


def _with_val_nll(record: Record, nll: float | None) -> Record:
    if nll is not None:
        return record | {"val_nll": nll}
    return {key: value for key, value in record.items() if not key.startswith("val_")}
