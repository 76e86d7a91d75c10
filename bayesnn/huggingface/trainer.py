"""`transformers.Trainer` on the ELBO, and a guard for any trainer of a Bayesian model."""

import weakref
from collections.abc import Sized
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from bayesnn.elbo import ELBOLoss
from bayesnn.errors import InputError
from bayesnn.files import POSTERIOR_FILE
from bayesnn.huggingface import patches
from bayesnn.huggingface.detect import callers_argument
from bayesnn.huggingface.pretrained import load_plain_weights, read_pretrained
from bayesnn.likelihoods.base import LikelihoodLike
from bayesnn.likelihoods.pairing import attach, default_likelihood
from bayesnn.likelihoods.targets import values_of
from bayesnn.optimizers.base import ELBOOptimizer
from bayesnn.posteriors.slot import KLWatch
from bayesnn.predicting.batches import aligned_after_prompt, split_batch
from bayesnn.sampling.calls import is_encoder_decoder
from bayesnn.saving import form
from bayesnn.training.guards import labels_are_tokens, refuse_copying

__all__ = ["ELBOTrainer"]


class ELBOTrainer(transformers.Trainer):
    """A `transformers.Trainer` whose loss, for each optimiser step, is `ELBOLoss`'s.

    Its checkpoints hold the whole posterior. `eval_loss` is the mean NLL, with a draw per batch.

    Args:
        *args: as for `transformers.Trainer`. The model is one that `bayesianize` returned.
        likelihood: by default the one that `load` restored. Otherwise it is categorical, over each
            next token for a causal language model, or Bernoulli for a multi-label `problem_type`.
        beta: the weight of the KL. Anything but 1 gives a tempered posterior.
        num_data: the number of training examples, by default the data set's length.
        **kwargs: as for `transformers.Trainer`.
    """

    model: Any
    objective: ELBOLoss

    def __init__(
        self,
        *args: Any,
        likelihood: LikelihoodLike | None = None,
        beta: float = 1.0,
        num_data: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if num_data is None and not isinstance(self.train_dataset, Sized):
            raise InputError("there is no train_dataset with a length; pass num_data=")
        num_data = len(self.train_dataset) if num_data is None else num_data  # type: ignore[arg-type]
        self._is_likelihood_assumed = likelihood is None and not hasattr(self.model, "likelihood")
        self._has_checked_labels = False
        if likelihood is None:
            likelihood = default_likelihood(self.model, next_token=_is_causal(self.model))
        self.objective = ELBOLoss(self.model, likelihood, num_data, beta=beta)
        self.likelihood = self.objective.likelihood.to(self.args.device)
        self._refuse_other_objectives()
        attach(self.model, self.likelihood)
        self.model_accepts_loss_kwargs = True  # Else it divides by the accumulation steps again.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], int]:
        """The batches of one optimiser step, and their number of examples."""
        batches, _ = super().get_batch_samples(*args, **kwargs)
        self.likelihood.zero_grad()
        return batches, sum(len(values_of(_split(batch)[1])) for batch in batches)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """In training, this batch's share of the step's negative ELBO per example."""
        arguments, target = _split(inputs)
        if _is_packed(arguments):
            raise InputError("ELBOTrainer counts a row as one example; pad batches, not pack them")
        if is_encoder_decoder(self.model):
            arguments["labels"] = values_of(target)  # The decoder's inputs are made from them.
        elif not self._has_checked_labels:
            self._check_labels(arguments, values_of(target))
        output = model(**arguments)
        scored = aligned_after_prompt(self.model, self.likelihood, output, target)
        if model.training:
            count = len(values_of(target))
            loss = self.objective(*scored) * count / (num_items_in_batch or count)
        else:
            loss = self.objective.nll(*scored)
        return (loss, output) if return_outputs else loss

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Weights that have a prior do not decay."""
        plain = form.plain_parameters(model)
        names = set(super().get_decay_parameter_names(model))
        return [name for name, p in model.named_parameters() if name in names and p in plain]

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' optimiser, which also trains the likelihood's parameters."""
        optimizer = super().create_optimizer(*args, **kwargs)
        known = {p for group in optimizer.param_groups for p in group["params"]}
        if missing := [p for p in self.likelihood.parameters() if p not in known]:
            optimizer.add_param_group({"params": missing, "weight_decay": 0.0})
        return optimizer

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        _restore(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        _restore(self.model, Path(str(self.state.best_model_checkpoint)))

    def _check_labels(self, arguments: dict[str, Any], labels: Tensor) -> None:
        refuse_copying(self.objective, arguments, labels)
        shifts_by_default = self._is_likelihood_assumed and _is_causal(self.model)
        if shifts_by_default and labels_are_tokens(arguments, labels) is False:
            raise InputError(
                "the labels are not the input tokens, so they may be shifted already; pass "
                "likelihood=CategoricalLikelihood(), with next_token=True if they are not"
            )
        self._has_checked_labels = True

    def _refuse_other_objectives(self) -> None:
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        learns_noise = any(True for _ in self.likelihood.parameters())
        refusals = {
            "needs a transformers or peft model; use bayesnn.Trainer": (
                not hasattr(self.model, "save_pretrained")
            ),
            "finds no posterior in the active adapter; call set_adapter before bayesianize": (
                hasattr(self.model, "peft_config") and not patches.trainable_posteriors(self.model)
            ),
            "takes no model_init; pass the model": self.model_init is not None,
            "takes no label smoothing; give soft labels": self.args.label_smoothing_factor,
            "takes no compute_loss_func; pass likelihood=": self.compute_loss_func is not None,
            "adds the KL itself; use one of torch's optimisers": (
                isinstance(self.optimizer, ELBOOptimizer)
            ),
            "does not shard a model; use DDP": is_sharded,
            "learns a likelihood's parameters only in one process, with its own optimiser; fix "
            "them, or use bayesnn.Trainer": (
                learns_noise and (self.args.world_size > 1 or self.optimizer is not None)
            ),
        }
        for message, applies in refusals.items():
            if applies:
                raise InputError(f"ELBOTrainer {message}")


def guard(trainer: transformers.Trainer) -> None:
    """Give a running trainer a `_Guard`, unless it has one."""
    if not any(isinstance(each, _Guard) for each in trainer.callback_handler.callbacks):
        trainer.add_callback(callback := _Guard(trainer))
        # The training and its first step have begun already.
        callback.on_train_begin()
        callback.on_step_begin()


class _Guard(transformers.TrainerCallback):
    """Refuses an update without the KL, and completes the checkpoints that the trainer loads.

    Of a checkpoint, `transformers.Trainer` reads only the means.
    """

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer = weakref.proxy(trainer)
        self._watch: KLWatch | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        patches.apply(self._trainer.model)
        self._complete(callers_argument("resume_from_checkpoint", str | Path))

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        model, optimizer, self._watch = self._trainer.model, self._trainer.optimizer, None
        # accelerate may have wrapped the optimiser.
        adds_kl = isinstance(getattr(optimizer, "optimizer", optimizer), ELBOOptimizer)
        if not adds_kl and (trained := patches.trainable_posteriors(model)):
            self._watch = KLWatch([q.slot for q in trained], trained[0].mean.device)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        watch, self._watch = self._watch, None
        # A gradient of 0 counts, as a schedule for beta may start there.
        if watch is not None and all(witness.grad is None for witness in watch._witnesses):
            raise InputError(
                "this Bayesian model is training without its KL, so its posterior would collapse; "
                "use bayesnn.huggingface.ELBOTrainer, or give this trainer ELBOAdam or a loss "
                "that uses ELBOLoss or kl_divergence in every step, if only times zero"
            )

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._trainer.args.load_best_model_at_end:
            self._complete(self._trainer.state.best_model_checkpoint)

    def _complete(self, checkpoint: str | Path | None) -> None:
        if isinstance(self._trainer, ELBOTrainer):  # It loads the whole posterior itself.
            return
        if checkpoint is not None and Path(checkpoint, POSTERIOR_FILE).is_file():
            _restore(self._trainer.model, Path(checkpoint))


def _restore(model: nn.Module, folder: Path) -> None:
    if not (folder / POSTERIOR_FILE).is_file():
        raise InputError(f"{folder} holds no posterior; resume from an ELBOTrainer's checkpoint")
    (state, notes), holder = read_pretrained(folder), form.holder_of(model)
    load_plain_weights(model, folder, notes)
    form.load_into(holder, form.completed(holder, state, notes["left_out"], folder), folder)


def _split(batch: Any) -> tuple[dict[str, Any], Tensor]:
    arguments, target = split_batch(batch)
    if target is None:
        raise InputError("a batch has no labels; give each example its `labels`")
    return arguments, target


def _is_causal(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not is_encoder_decoder(model)


def _is_packed(arguments: dict[str, Any]) -> bool:
    """Whether a row holds several examples. Its positions then restart at 0."""
    positions = arguments.get("position_ids")
    if positions is None or arguments.get("attention_mask") is not None:
        return False
    return bool((positions[..., 1:] == 0).any())
