"""Noticing that a model trains without its KL, as it does on the loss that transformers computes.

A `transformers.Trainer` is refused before its first update. A user's own loop gets a warning.
"""

import warnings
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from bayesnn.errors import InputError, PosteriorWarning
from bayesnn.huggingface.detect import calling_trainer
from bayesnn.optimizers.base import ELBOOptimizer
from bayesnn.posteriors import Posterior, named_posteriors
from bayesnn.sampling.calls import tensors_in


def trainable_posteriors(model: nn.Module) -> list[Posterior]:
    return [q for _, q in named_posteriors(model) if any(p.requires_grad for p in q.parameters())]


def is_kl_missing(model: nn.Module) -> bool:
    """Whether the model has posteriors to train, and no loss or optimiser has used their KL."""
    if any(posterior.slot.has_met_a_kl for _, posterior in named_posteriors(model)):
        return False
    return bool(trainable_posteriors(model))


def warn_in_backward(model: nn.Module, output: object) -> None:
    """After a forward pass: warn if the KL is still missing when `output` gets its gradient."""

    def warn(grads: object) -> None:
        if is_kl_missing(model):
            warnings.warn(
                "this Bayesian model is training without its KL, so its posterior will collapse; "
                "use ELBOLoss or ELBOAdam",
                PosteriorWarning,
                stacklevel=1,
            )

    if not model.training or torch.compiler.is_compiling():
        return
    if is_kl_missing(model) and calling_trainer() is None:
        for tensor in tensors_in(output)[:2]:  # The loss, if there is one, and the logits.
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(warn)


def require_kl(trainer: Any) -> None:
    """Make a running trainer refuse each update whose loss and optimiser both lack the KL."""
    if not any(isinstance(each, _RequireKL) for each in trainer.callback_handler.callbacks):
        trainer.add_callback(callback := _RequireKL())
        # The first step has begun already.
        callback.on_step_begin(model=trainer.model, optimizer=trainer.optimizer)


class _RequireKL(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]  # accelerate may have wrapped it.
        adds_kl = isinstance(getattr(optimizer, "optimizer", optimizer), ELBOOptimizer)
        for _, posterior in named_posteriors(kwargs["model"]):
            posterior.slot.has_met_a_kl = adds_kl

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if is_kl_missing(kwargs["model"]):
            raise InputError(
                "this Bayesian model is training without its KL, so its posterior would collapse; "
                "use bayesnn.huggingface.ELBOTrainer, or give this trainer ELBOAdam or a loss "
                "that uses ELBOLoss or kl_divergence in every step, if only times zero"
            )
