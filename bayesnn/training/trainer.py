"""The training loop."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from bayesnn import environment as env
from bayesnn.elbo import ELBOLoss, Objective
from bayesnn.errors import InputError, NonFiniteLossError, shown
from bayesnn.kernels.sharding import is_sharded
from bayesnn.likelihoods import LikelihoodLike, as_likelihood
from bayesnn.likelihoods.pairing import forgotten_if_refused, own_or_assumed, remember
from bayesnn.likelihoods.watch import watch_of
from bayesnn.likelihoods.weights import Target, values_of
from bayesnn.predicting.batches import Batches, Data
from bayesnn.predicting.cutting import DEFAULT_BATCH_SIZE
from bayesnn.predicting.width import warn_if_degenerate
from bayesnn.sampling.calls import dtype_of
from bayesnn.saving import saved
from bayesnn.training.checkpoint import Record, TrainingState, require_own_history, write_history
from bayesnn.training.folds import Folded, FoldedStep
from bayesnn.training.guards import (
    guard_output,
    guard_targets,
    keep_examples_intact,
    refuse_copying,
    start_training,
)
from bayesnn.training.optimizer import OptimizerFactory
from bayesnn.training.options import TrainerOptions
from bayesnn.training.schedule import CosineSchedule, OwnSchedule, Schedule, SchedulerFactory
from bayesnn.training.snapshots import are_finite, undone_if_ruined
from bayesnn.training.step import Step
from bayesnn.training.together import MixtureStep, can_train_together
from bayesnn.training.validation import validate, validation_batches

CHECKPOINT_FILE = "checkpoint.safetensors"
HISTORY_FILE = "history.csv"


class Trainer:
    """Fits any model by the ELBO, or by another objective.

    Args:
        model: any module. It is trained in place. All of a `Mixture`'s components take each step.
        likelihood: a `Likelihood`, or a function from an output to a distribution. By default it
            is the one that `load` restored, or else categorical.
        objective: called as `objective(model, likelihood, num_data, beta=beta)`.
        augment: applied to each batch's inputs, on the device.
        callback: called with each epoch's record, in every process.
        out: a folder for the checkpoint and history.csv, written after each epoch.
        optimizer: "adam", "natural", or a function from a list of parameters to an optimiser.
        scheduler: a function from the optimiser to a scheduler, in place of `schedule`.
        scheduler_every: when that steps. `ReduceLROnPlateau` steps after each validation.
        save_frozen: whether checkpoints hold frozen parameters. By default they do, except for
            those of a transformers, peft or timm model.
        **options: the fields of `TrainerOptions`, such as `epochs`, `lr`, `accumulate` and `beta`.

    Example:
        history = Trainer(model, epochs=20, lr=2e-3).fit((x, y), (x_val, y_val))
    """

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike | None = None,
        *,
        objective: Callable[..., Objective] = ELBOLoss,
        augment: Callable[[Any], Any] | None = None,
        callback: Callable[[Record], object] | None = None,
        out: str | os.PathLike[str] | None = None,
        optimizer: str | OptimizerFactory = "adam",
        scheduler: SchedulerFactory | None = None,
        scheduler_every: Literal["step", "epoch"] = "step",
        save_frozen: bool | None = None,
        **options: Any,
    ) -> None:
        _check_factories(optimizer, scheduler, scheduler_every, options)
        self._factory = None if isinstance(optimizer, str) else optimizer
        options = (
            {"schedule": "constant"} | options
            if self._factory
            else options | {"optimizer": optimizer}
        )
        self._scheduler, self._scheduler_every = scheduler, scheduler_every
        self._save_frozen = save_frozen
        if isinstance(options.get("device"), torch.device):
            options["device"] = str(options["device"])
        if any(is_sharded(parameter) for parameter in model.parameters()):
            raise InputError("Trainer runs DDP, not FSDP; train a sharded model in a plain loop")
        self.model = model
        self.likelihood = own_or_assumed(model) if likelihood is None else as_likelihood(likelihood)
        self.options = TrainerOptions.parse(options)
        self.device = env.pick_device(self.options.device)
        self._objective, self._augment, self._callback = objective, augment, callback
        self._out = None if out is None else Path(out)
        self._first_batch: tuple[Any, Target] | None = None

    def fit(
        self,
        data: Data,
        val_data: Data | None = None,
        *,
        resume: bool = False,
        num_data: int | None = None,
    ) -> list[Record]:
        """Train the model in place, on the trainer's device.

        Args:
            data: an (x, y) pair of tensors or arrays with a row per example, a `Dataset` or a
                loader of batches. `y` may be `Weighted`.
            val_data: held-out examples in the same form, which add `val_nll` to the records.
            resume: go on from the checkpoint in `out`, if there is one.
            num_data: the size of the training set. By default it is counted, which takes a pass
                over a loader that has its own `collate_fn`.

        Returns:
            A record for each epoch, with `loss` and `nll` per example, and the whole `kl` and
            `elbo` in nats, each averaged over the epoch's steps.
        """
        options = self.options
        env.start_on(self.device)
        if options.patience is not None and val_data is None:
            raise InputError("patience needs validation data; pass some, or leave patience out")
        batches = Batches(
            data,
            options.batch_size,
            self.device,
            dtype=dtype_of(self.model),
            shuffle=True,
            rank=env.rank(),
            world_size=env.world_size(),
            takes_weights=True,
        )
        if num_data is None:
            with env.seeded(0):  # Counting may read the data.
                num_data = batches.num_examples
        if num_data is None:
            raise InputError("the data has no length; pass fit(..., num_data=...)")
        self._has_stepped = False
        with forgotten_if_refused(self.model, lambda: self._has_stepped):
            objective = self._objective(self.model, self.likelihood, num_data, beta=options.beta)
            objective = objective.to(self.device)
            step = _step_for(objective)(objective, options, self.device, self._factory)
            remember(self.model, self.likelihood)
            with step.running(), watch_of(self.likelihood).trusting_devices():
                history = self._train(objective, step, batches, val_data, resume)
        if type(objective) is ELBOLoss and self._first_batch is not None:
            batch, beta = self._first_batch, float(objective.beta)
            with step.autocast():
                warn_if_degenerate(self.model, self.likelihood, batch, num_data, beta, stacklevel=3)
        self._first_batch = None
        return history

    def _train(
        self, objective: Objective, step: Step, batches: Batches, val_data: Data, resume: bool
    ) -> list[Record]:
        options, schedule = self.options, self._schedule_for(step, val_data is not None)
        state = self._starting_state(objective, step, schedule, resume)
        keep_examples_intact(step, objective, self._augment, batches)
        val_batches = None
        if val_data is not None:
            size = max(options.batch_size, DEFAULT_BATCH_SIZE)
            val_batches = validation_batches(objective, batches, val_data, size)
        check_targets = guard_targets(step, objective, self._augment, batches, val_batches)

        steps = self._steps_in(batches, objective)
        with tqdm(
            total=options.epochs * steps,
            initial=len(state.history) * steps,
            unit="step",
            mininterval=0.5,
            disable=not options.progress or env.rank() != 0,
        ) as bar:
            while len(state.history) < options.epochs and not self._has_stalled(state.history):
                started = time.perf_counter()
                with undone_if_ruined(objective, step.parameters):
                    record = self._train_epoch(objective, step, batches, state, bar, check_targets)
                if val_batches is not None and env.rank() == 0 and self._is_checked(record):
                    with env.seeded(env.derive_seed(state.seed), self.device):
                        record |= validate(
                            self.model, self.likelihood, val_batches, options.val_samples
                        )
                    check_targets()
                record = env.from_first_rank(record | {"seconds": time.perf_counter() - started})
                schedule.after_epoch(record.get("val_nll"))
                self._finish_epoch(state, record)
                shown = ("epoch", "nll", "kl", "elbo", "val_nll", "val_accuracy")
                bar.set_postfix({key: record[key] for key in shown if key in record}, refresh=False)
        if state.best:
            objective.load_state_dict(state.best)
        return state.history

    def _steps_in(self, batches: Batches, objective: Objective) -> int:
        return math.ceil(batches.count(objective.num_data) / self.options.accumulate)

    def _schedule_for(self, step: Step, has_validation: bool) -> Schedule:
        if self._scheduler is not None:
            every = self._scheduler_every
            return OwnSchedule(step.optimizer, self._scheduler, every, has_validation)
        return (CosineSchedule if self.options.schedule == "cosine" else Schedule)(step.optimizer)

    def _starting_state(
        self, objective: Objective, step: Step, schedule: Schedule, resume: bool
    ) -> TrainingState:
        seed = self.options.seed
        seed = env.from_first_rank(int(torch.randint(2**62, ())) if seed is None else seed)
        name = type(step.optimizer).__name__ if self._factory else self.options.optimizer
        is_users = self._factory is not None or self._scheduler is not None
        state = TrainingState(objective, schedule, step.objective, name, seed, is_users)
        if self._out is None:
            if resume:
                raise InputError("resume=True needs the checkpoint's folder; pass Trainer(out=...)")
            return state
        require_own_history(self._out / HISTORY_FILE)
        state.left_out = saved.checksums_of(objective, self._not_to_save())
        if (self._out / CHECKPOINT_FILE).exists():
            if not resume:
                raise InputError(
                    f"{self._out} already holds a checkpoint; pass resume=True, or another folder"
                )
            state.restore(self._out / CHECKPOINT_FILE)
            self._write_history(state.history)
        return state

    def _not_to_save(self) -> set[Tensor]:
        if self._save_frozen is None:
            return saved.frozen_backbone(self.model)
        plain = () if self._save_frozen else saved.plain_parameters(self.model)
        return {parameter for parameter in plain if not parameter.requires_grad}

    def _train_epoch(
        self,
        objective: Objective,
        step: Step,
        batches: Batches,
        state: TrainingState,
        bar: Any,
        check_targets: Callable[[], None],
    ) -> Record:
        epoch, steps = len(state.history), self._steps_in(batches, objective)
        rows, sizes = [], []
        start_training(objective)
        with env.seeded(env.derive_seed(state.seed, epoch, env.rank()), self.device):
            order_seed = env.derive_seed(state.seed, epoch)
            groups = _in_groups(batches.epoch(epoch, order_seed), self.options.accumulate)
            for index, group in enumerate(groups):
                if epoch == index == 0:
                    refuse_copying(objective, group[0][0], values_of(group[0][1]))
                epochs_done = epoch + min(index / steps, 1)
                state.schedule.before_step(epochs_done / self.options.epochs)
                if self.options.kl_warmup:
                    step.set_beta(self._beta_at(epochs_done))
                if self._augment:
                    group = [(self._augment(inputs), target) for inputs, target in group]
                if index == 0:
                    self._first_batch = group[0]
                    if epoch == 0:
                        guard_output(step, objective, group[0][0])
                lr = step.optimizer.param_groups[0]["lr"]
                rows.append(step(*group[0], *group[1:]))
                self._has_stepped = True
                sizes.append(sum(len(values_of(target)) for _, target in group))
                bar.update()
                if step.has_failed(rows[-1]):
                    break
                state.schedule.after_step()
        check_targets()
        if not rows:
            raise InputError("the data gave no batch; check its batch_size and drop_last")
        terms = torch.stack(rows)
        if env.world_size() > 1:
            torch.distributed.all_reduce(terms)
        terms = terms.cpu().double() / env.world_size()
        self._require_finite(terms[:, 0], step.parameters, epoch, steps)
        weights = torch.tensor(sizes, dtype=terms.dtype, device="cpu")
        loss, nll, kl = (weights @ terms / weights.sum()).tolist()
        return {
            "epoch": epoch + 1,
            "loss": loss,
            "nll": nll,
            "kl": kl,
            "elbo": -(objective.num_data * nll + kl),
            "beta": self._beta_at(epoch + 1),
            "lr": math.nan if lr is None else float(lr),
        }

    def _beta_at(self, epochs_done: float) -> float:
        warmup = self.options.kl_warmup
        return self.options.beta * (min(epochs_done / warmup, 1) if warmup else 1)

    def _require_finite(
        self, losses: Tensor, parameters: list[nn.Parameter], epoch: int, steps: int
    ) -> None:
        bad_steps = (~losses.isfinite()).nonzero()
        if not len(bad_steps) and are_finite(parameters):
            return
        what, index = ("loss", int(bad_steps[0])) if len(bad_steps) else ("update", len(losses) - 1)
        saved = epoch - epoch % self.options.check_every
        kept = f"; the checkpoint from epoch {saved} is kept" if self._out and saved else ""
        raise NonFiniteLossError(
            f"the {what} is not finite at step {epoch * steps + index + 1} (epoch {epoch + 1})"
            f"{kept}; check the data for NaN, or for targets that the likelihood rules out, or "
            "lower lr"
        )

    def _is_checked(self, record: Record) -> bool:
        epoch = record["epoch"]
        return epoch % self.options.check_every == 0 or epoch == self.options.epochs

    def _finish_epoch(self, state: TrainingState, record: Record) -> None:
        state.history.append(record)
        if self._epochs_since_best(state.history) == 0:
            state.best = {
                k: v.to("cpu", copy=True) for k, v in state.objective.state_dict().items()
            }
        if self._out is not None and env.rank() == 0 and self._is_checked(record):
            state.save(self._out / CHECKPOINT_FILE)
            self._write_history(state.history)
        if self._callback is not None:
            self._callback(dict(record))

    def _write_history(self, history: list[Record]) -> None:
        if self._out is not None and env.rank() == 0:
            write_history(self._out / HISTORY_FILE, history)

    def _epochs_since_best(self, history: list[Record]) -> int | None:
        """Epochs since the best validation NLL. Those of the KL's warm-up do not compete."""
        if self.options.patience is None:
            return None
        scores = [
            (record["val_nll"], record["epoch"])
            for record in history
            if record["epoch"] >= self.options.kl_warmup
            and record.get("val_nll", math.inf) < math.inf
        ]
        return len(history) - int(min(scores)[1]) if scores else None

    def _has_stalled(self, history: list[Record]) -> bool:
        waited = self._epochs_since_best(history)
        return (
            waited is not None
            and waited >= (self.options.patience or 0)
            and self._is_checked(history[-1])
        )


def _check_factories(optimizer: Any, scheduler: Any, every: str, options: dict[str, Any]) -> None:
    if not isinstance(optimizer, str) and not callable(optimizer):
        raise InputError(
            "optimizer takes 'adam', 'natural' or a function, such as "
            "lambda params: torch.optim.SGD(params, lr=0.1)"
        )
    if scheduler is not None and not callable(scheduler):
        raise InputError(
            "scheduler takes a function, such as lambda optimizer: StepLR(optimizer, 9)"
        )
    if every not in ("step", "epoch"):
        raise InputError(f"scheduler_every should be 'step' or 'epoch', got {shown(every)}")
    if callable(optimizer) and (given := options.keys() & {"lr", "weight_decay"}):
        raise InputError(f"{min(given)} has no effect on your own optimiser; set it there")
    if scheduler is not None and options.get("schedule") == "cosine":
        raise InputError("scheduler replaces schedule; leave one of them out")


def _in_groups(batches: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while group := list(itertools.islice(batches, size)):
        yield group


def _step_for(objective: Objective) -> type[Step]:
    if isinstance(objective.model, Folded):
        return FoldedStep
    return MixtureStep if can_train_together(objective) else Step
