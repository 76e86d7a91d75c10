"""`transformers.Trainer` on the ELBO. It needs `pip install ".[huggingface]"`."""

from collections.abc import Sized
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from bayesnn.convert import hub_methods, saved
from bayesnn.convert.pretrained import (
    POSTERIOR_FILE,
    holder_of,
    load_plain_weights,
    read_pretrained,
)
from bayesnn.errors import InputError
from bayesnn.inference.batches import split_batch
from bayesnn.inference.objectives import ELBOLoss
from bayesnn.likelihoods import BernoulliLikelihood, CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.function import LikelihoodLike
from bayesnn.likelihoods.memory import attach
from bayesnn.likelihoods.weights import values_of
from bayesnn.optimizers.base import ELBOOptimizer

__all__ = ["ELBOTrainer"]


class ELBOTrainer(transformers.Trainer):
    """A `transformers.Trainer` whose loss, for each optimiser step, is `ELBOLoss`'s.

    Its checkpoints hold the whole posterior. `eval_loss` is the mean NLL, with a draw per batch.

    Args:
        *args: as for `transformers.Trainer`. The model is one that `bayesianize` returned.
        likelihood: by default categorical, over each next token for a causal language model, and
            Bernoulli where the config's `problem_type` is multi-label.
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
        likelihood = _default_likelihood(self.model) if likelihood is None else likelihood
        self.objective = ELBOLoss(self.model, likelihood, num_data, beta=beta)
        self.likelihood = self.objective.likelihood.to(self.args.device)
        self._refuse_other_objectives()
        hub_methods.adapt(self.model)
        attach(self.model, self.likelihood)
        self.model_accepts_loss_kwargs = True  # So the loss is not divided by the steps again.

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
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            arguments["labels"] = values_of(target)  # The decoder's inputs are made from them.
        output = model(**arguments)
        if model.training:
            count = len(values_of(target))
            loss = self.objective(output, target) * count / (num_items_in_batch or count)
        else:
            loss = self.objective.nll(output, target)
        return (loss, output) if return_outputs else loss

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Weights that have a prior do not decay."""
        plain = saved.plain_parameters(model)
        names = set(super().get_decay_parameter_names(model))
        return [name for name, p in model.named_parameters() if name in names and p in plain]

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """The usual one, which also trains the likelihood's parameters."""
        optimizer = super().create_optimizer(*args, **kwargs)
        known = {p for group in optimizer.param_groups for p in group["params"]}
        if own := [p for p in self.likelihood.parameters() if p not in known]:
            optimizer.add_param_group({"params": own, "weight_decay": 0.0})
        return optimizer

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._restore(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._restore(Path(str(self.state.best_model_checkpoint)))

    def _restore(self, folder: Path) -> None:
        if not (folder / POSTERIOR_FILE).is_file():
            raise InputError(
                f"{folder} holds no posterior; resume from an ELBOTrainer's checkpoint"
            )
        (state, notes), holder = read_pretrained(folder), holder_of(self.model)
        load_plain_weights(self.model, folder, notes)
        saved.load_into(holder, saved.completed(holder, state, notes["left_out"], folder), folder)

    def _refuse_other_objectives(self) -> None:
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        learns_noise = any(True for _ in self.likelihood.parameters())
        faults = {
            "needs a transformers or peft model; use bayesnn.Trainer": (
                not hasattr(self.model, "save_pretrained")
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
        for fault, applies in faults.items():
            if applies:
                raise InputError(f"ELBOTrainer {fault}")


def _split(batch: Any) -> tuple[dict[str, Any], Tensor]:
    arguments, target = split_batch(batch)
    if target is None:
        raise InputError("a batch has no labels; give each example its `labels`")
    return arguments, target


def _default_likelihood(model: Any) -> Likelihood:
    config = getattr(model, "config", None)
    if getattr(config, "problem_type", None) == "multi_label_classification":
        return BernoulliLikelihood()
    generates = hasattr(model, "can_generate") and model.can_generate()
    is_causal = generates and not getattr(config, "is_encoder_decoder", False)
    return CategoricalLikelihood(next_token=is_causal)
