"""The training loop."""

import itertools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from bayesnn import environment as env
from bayesnn.elbo import ELBOLoss, Objective
from bayesnn.errors import (
    ConvergenceWarning,
    InputError,
    NonFiniteLossError,
    require_adam_betas,
    require_non_negative,
    require_positive,
    shown,
)
from bayesnn.files import CHECKPOINT_FILE, INFO_FILE, require_own
from bayesnn.kernels.sharding import is_sharded
from bayesnn.likelihoods import LikelihoodLike, as_likelihood
from bayesnn.likelihoods.checks import TargetCheck, targets_checked_by_caller
from bayesnn.likelihoods.pairing import default_likelihood, record_kind, restore_kind_on_error
from bayesnn.likelihoods.targets import values_of
from bayesnn.predicting.batches import Batch, Batches, Data
from bayesnn.predicting.width import warn_if_degenerate
from bayesnn.sampling.calls import Inputs, dtype_of
from bayesnn.training.checkpoint import (
    HISTORY_FILE,
    HISTORY_MARKER,
    Record,
    TrainingState,
    write_history,
)
from bayesnn.training.guards import Guards, are_finite, refuse_copying, undone_if_ruined
from bayesnn.training.noise import NoiseSettler
from bayesnn.training.optimizer import OptimizerFactory, Schedule, SchedulerFactory, scale_rates
from bayesnn.training.options import TrainerOptions
from bayesnn.training.stack import training_together
from bayesnn.training.step import Step
from bayesnn.training.validation import validate, validation_batches

_SHOWN = "epoch", "nll", "kl", "elbo", "val_nll", "val_accuracy"
# In nats per example. A Gaussian's std that is twice too large costs this much.
_UNSETTLED_EXCESS = 0.3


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
        lr_warmup: the epochs over which the learning rate rises, on top of `schedule`.
        lr_scales: factors on `lr`, by the names in `model.named_parameters()`. Components of a
            `Mixture` that train as one batch take the first one's factors.
        adam_betas: the decay rates of Adam's two averages, (0.9, 0.999) by default.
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
        augment: Callable[[Inputs], Inputs] | None = None,
        callback: Callable[[Record], object] | None = None,
        out: str | os.PathLike[str] | None = None,
        optimizer: str | OptimizerFactory = "adam",
        scheduler: SchedulerFactory | None = None,
        scheduler_every: Literal["step", "epoch"] = "step",
        lr_warmup: float = 0,
        lr_scales: Mapping[str, float] | None = None,
        adam_betas: tuple[float, float] | None = None,
        save_frozen: bool | None = None,
        **options: Any,
    ) -> None:
        _check_factories(optimizer, scheduler, scheduler_every, options)
        require_non_negative("lr_warmup", lr_warmup)
        if lr_warmup and scheduler is not None:
            raise InputError("scheduler replaces lr_warmup; leave one of them out")
        if lr_scales and callable(optimizer):
            raise InputError("lr_scales has no effect on your own optimiser; give it groups")
        if adam_betas is not None:
            require_adam_betas("adam_betas", adam_betas)
            if optimizer != "adam":
                raise InputError("adam_betas has no effect on another optimiser; leave it out")
        self._lr_warmup, self._lr_scales = lr_warmup, dict(lr_scales or {})
        self._adam_betas = adam_betas
        self._factory = None if isinstance(optimizer, str) else optimizer
        if self._factory is None:
            options["optimizer"] = optimizer
        else:
            options.setdefault("schedule", "constant")
        self._scheduler, self._scheduler_every = scheduler, scheduler_every
        self._save_frozen = save_frozen
        if isinstance(options.get("device"), torch.device):
            options["device"] = str(options["device"])
        if any(is_sharded(parameter) for parameter in model.parameters()):
            raise InputError("Trainer runs DDP, not FSDP; train a sharded model in a plain loop")
        self.model = model
        self.likelihood = (
            default_likelihood(model) if likelihood is None else as_likelihood(likelihood)
        )
        self.options = TrainerOptions.parse(options)
        self.device = env.pick_device(self.options.device)
        self._objective, self._augment, self._callback = objective, augment, callback
        self._out = None if out is None else Path(out)
        self._first_batch: Batch | None = None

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
                over a loader that has a custom `collate_fn`.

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
        if resume and self._out is None:
            raise InputError("resume=True needs the checkpoint's folder; pass Trainer(out=...)")

        self._has_stepped = False
        with restore_kind_on_error(self.model, lambda: self._has_stepped):
            objective = self._objective(self.model, self.likelihood, num_data, beta=options.beta)
            objective = objective.to(self.device)
            # A custom optimiser gets the networks' own tensors, as it may treat each as a whole.
            with training_together(objective, batches, may_batch=self._factory is None) as trained:
                step = Step(objective, options, self.device, self._factory)
                if self._lr_scales:
                    scale_rates(step.optimizer, self._scales_by_parameter(step))
                if self._adam_betas is not None:
                    for group in step.optimizer.param_groups:
                        group["betas"] = tuple(map(float, self._adam_betas))
                record_kind(self.model, self.likelihood)
                state = self._starting_state(trained, step, val_data is not None, resume)
                with targets_checked_by_caller(self.likelihood) as check:
                    self._train(step, state, batches, val_data, num_data, check)
        if type(objective) is ELBOLoss and self._first_batch is not None:
            batch, beta = self._first_batch, float(objective.beta)
            with step.autocast():
                warn_if_degenerate(self.model, self.likelihood, batch, num_data, beta, stacklevel=3)
        self._first_batch = None
        return state.history

    def _scales_by_parameter(self, step: Step) -> dict[Tensor, float]:
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for name, scale in self._lr_scales.items():
            if name not in parameters:
                raise InputError(f"lr_scales names {name!r}, which model.named_parameters() lacks")
            require_positive(f"the factor of {name} in lr_scales", scale)
        scales: dict[Tensor, float] = {parameters[k]: v for k, v in self._lr_scales.items()}
        batched = {} if step.stack is None else step.stack.parts
        return scales | {
            whole: scales[parts[0]] for whole, parts in batched.items() if parts[0] in scales
        }

    def _starting_state(
        self, trained: nn.Module, step: Step, has_validation: bool, resume: bool
    ) -> TrainingState:
        options, is_custom = self.options, self._factory is not None
        schedule = Schedule(
            step.optimizer,
            options,
            self._scheduler,
            self._scheduler_every,
            has_validation,
            self._lr_warmup,
        )
        seed = int(torch.randint(2**62, ())) if options.seed is None else options.seed
        state = TrainingState(
            trained,
            schedule,
            optimizer_name=type(step.optimizer).__name__ if is_custom else options.optimizer,
            is_custom_optimizer=is_custom,
            # A `Stack` that the caller made is saved as it is.
            batched={} if step.stack is None or step.stack is self.model else step.stack.parts,
            seed=env.from_first_rank(seed),
        )
        if self._out is None:
            return state
        if not resume and (self._out / INFO_FILE).exists():
            raise InputError(f"{self._out} holds a run of `bayesnn train`; pass another folder")
        require_own(self._out / HISTORY_FILE, HISTORY_MARKER)
        state.leave_out_frozen(self._save_frozen)
        if (self._out / CHECKPOINT_FILE).exists():
            if not resume:
                raise InputError(
                    f"{self._out} already holds a checkpoint; pass resume=True, or another folder"
                )
            state.restore(self._out / CHECKPOINT_FILE)
            if env.rank() == 0:
                write_history(self._out / HISTORY_FILE, state.history)
        return state

    def _train(
        self,
        step: Step,
        state: TrainingState,
        batches: Batches,
        val_data: Data,
        num_data: int,
        target_check: TargetCheck,
    ) -> None:
        options, model = self.options, state.trained.get_submodule("model")
        guards = Guards(model, step.objective, self._augment, self.device, step.autocast)
        guards.keep_examples_intact(batches, num_data)
        val_batches = None
        if val_data is not None:
            val_batches = validation_batches(model, self.likelihood, batches, val_data)
        data = [batches] if val_batches is None else [batches, val_batches]
        guards.check_targets(target_check, data, options.compile)

        num_steps = math.ceil(batches.count(num_data) / options.accumulate)
        # A user's optimiser takes all the steps itself.
        settles = self._factory is None and state.settles_noise
        noise = NoiseSettler(step, num_steps, state.seed, is_active=settles)
        with tqdm(
            total=options.epochs * num_steps,
            initial=len(state.history) * num_steps,
            unit="step",
            mininterval=0.5,
            disable=not options.progress or env.rank() != 0,
        ) as bar:
            while len(state.history) < options.epochs and not self._has_stalled(state.history):
                started = time.perf_counter()
                with undone_if_ruined(state.trained, step.parameters):
                    terms, sizes = self._train_epoch(
                        step, state, batches, num_steps, guards, noise, bar
                    )
                    target_check.flush()
                    record = self._record(step, terms, sizes, state, num_steps)
                noise.after_epoch(len(state.history) + 1)
                if val_batches is not None and env.rank() == 0 and self._is_checked(record):
                    with env.seeded(env.derive_seed(state.seed), self.device):
                        record |= validate(
                            self.model, self.likelihood, val_batches, options.val_samples
                        )
                    target_check.flush()
                record = env.from_first_rank(record | {"seconds": time.perf_counter() - started})
                self._finish_epoch(state, record)
                bar.set_postfix({k: record[k] for k in _SHOWN if k in record}, refresh=False)
        if state.best:
            self._return_to_best(state, noise)
        if self._factory is not None and noise.excess_nll() > _UNSETTLED_EXCESS:
            warnings.warn(
                "the likelihood's noise is far from the size of the residuals; in your optimiser, "
                "give the likelihood's parameters a group with a higher lr, such as 0.1, or start "
                "the noise near the residuals",
                ConvergenceWarning,
                stacklevel=3,
            )

    def _return_to_best(self, state: TrainingState, noise: NoiseSettler) -> None:
        """The best epoch may have come before the noise was free to grow."""
        last = None if self._out is None or env.rank() != 0 else state.copy_of_weights()
        state.trained.load_state_dict(state.best)
        if noise.settle(share_done=1) and self._out is not None and last is not None:
            state.keep_as_best()
            state.trained.load_state_dict(last)
            state.save(self._out / CHECKPOINT_FILE)
            state.trained.load_state_dict(state.best)

    def _train_epoch(
        self,
        step: Step,
        state: TrainingState,
        batches: Batches,
        num_steps: int,
        guards: Guards,
        noise: NoiseSettler,
        bar: tqdm,
    ) -> tuple[list[Tensor], list[int]]:
        """Take an epoch's steps, and return each one's terms and its number of examples."""
        options, epoch = self.options, len(state.history)
        terms, sizes = [], []
        _start_training(state.trained)
        if step.stack is not None:
            step.stack.follow_freezing()
        with env.seeded(env.derive_seed(state.seed, epoch, env.rank()), self.device):
            shuffled = batches.epoch(epoch, env.derive_seed(state.seed, epoch))
            for index, group in enumerate(_in_groups(shuffled, options.accumulate)):
                if epoch == index == 0:
                    refuse_copying(step.objective, group[0][0], values_of(group[0][1]))
                if self._augment:
                    group = [(self._augment(inputs), target) for inputs, target in group]
                if index == 0:
                    self._first_batch = group[0]
                    if epoch == 0:
                        guards.check_output(group[0][0])

                epochs_done = epoch + min(index / num_steps, 1)
                noise.before_step(group[0], epoch, index)
                state.schedule.before_step(epochs_done, num_steps)
                if options.kl_warmup:
                    step.set_beta(options.beta_at(epochs_done))
                terms.append(step(*group[0], *group[1:], ends_epoch=index + 1 >= num_steps))
                sizes.append(sum(len(values_of(target)) for _, target in group))
                self._has_stepped = True
                bar.update()
                if step.has_failed(terms[-1]):
                    break
                state.schedule.after_step()
        return terms, sizes

    def _record(
        self,
        step: Step,
        terms: list[Tensor],
        sizes: list[int],
        state: TrainingState,
        num_steps: int,
    ) -> Record:
        """An epoch's means, over all ranks. It raises if a loss or an update was not finite."""
        if not terms:
            raise InputError("the data gave no batch; check its batch_size and drop_last")
        epoch, table = len(state.history), torch.stack(terms)
        if env.world_size() > 1:
            torch.distributed.all_reduce(table)
        table = table.cpu().double() / env.world_size()
        self._require_finite(table[:, 0], step.parameters, epoch, num_steps)
        weights = torch.tensor(sizes, dtype=table.dtype, device="cpu")
        loss, nll, kl = (weights @ table / weights.sum()).tolist()
        if self.options.kl_warmup:
            step.set_beta(self.options.beta_at(epoch + 1))
        num_networks = 1 if step.stack is None else len(step.stack.networks)
        return {
            "epoch": epoch + 1,
            "loss": loss,
            "nll": nll,
            "kl": kl / num_networks,
            "elbo": -(step.objective.num_data * nll + kl) / num_networks,
            "beta": float(step.objective.beta),
            "lr": math.nan if state.schedule.last_lr is None else float(state.schedule.last_lr),
        }

    def _require_finite(
        self, losses: Tensor, parameters: list[nn.Parameter], epoch: int, num_steps: int
    ) -> None:
        bad_steps = (~losses.isfinite()).nonzero()
        if not len(bad_steps) and are_finite(parameters):
            return
        what, index = ("loss", int(bad_steps[0])) if len(bad_steps) else ("update", len(losses) - 1)
        saved = epoch - epoch % self.options.check_every
        kept = f"; the checkpoint from epoch {saved} is kept" if self._out and saved else ""
        raise NonFiniteLossError(
            f"the {what} is not finite at step {epoch * num_steps + index + 1} (epoch {epoch + 1})"
            f"{kept}; check the data for NaN, or for targets that the likelihood rules out, or "
            "lower lr"
        )

    def _finish_epoch(self, state: TrainingState, record: Record) -> None:
        state.schedule.after_epoch(record.get("val_nll"))
        state.history.append(record)
        if self._epochs_since_best(state.history) == 0:
            state.keep_as_best()
        if self._out is not None and env.rank() == 0 and self._is_checked(record):
            state.save(self._out / CHECKPOINT_FILE)
            write_history(self._out / HISTORY_FILE, state.history)
        if self._callback is not None:
            self._callback(dict(record))

    def _is_checked(self, record: Record) -> bool:
        """Whether this epoch is validated and saved."""
        epoch = record["epoch"]
        return epoch % self.options.check_every == 0 or epoch == self.options.epochs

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


def _check_factories(
    optimizer: object, scheduler: object, every: str, options: dict[str, Any]
) -> None:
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


def _in_groups(batches: Iterator[Batch], size: int) -> Iterator[list[Batch]]:
    while group := list(itertools.islice(batches, size)):
        yield group


def _start_training(model: nn.Module) -> None:
    """`train()`, but a frozen BatchNorm in eval mode keeps its statistics."""
    frozen = [
        module
        for module in model.modules()
        if getattr(module, "track_running_stats", False)
        and not module.training
        and {parameter.requires_grad for parameter in module.parameters()} == {False}
    ]
    model.train()
    for module in frozen:
        module.eval()
