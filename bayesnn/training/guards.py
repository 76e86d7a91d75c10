"""Precautions against training that would go wrong without a clear sign."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.inference.batches import Batches
from bayesnn.inference.objectives import Objective
from bayesnn.likelihoods import CategoricalLikelihood
from bayesnn.sampling.calls import call_model
from bayesnn.sampling.evaluating import evaluating
from bayesnn.training.environment import seeded
from bayesnn.training.step import Step


def start_training(model: nn.Module) -> None:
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


def guard_targets(
    step: Step, objective: Objective, augment: Callable[[Any], Any] | None, *data: Batches | None
) -> None:
    """Check the labels outside the step, where a GPU or a compiled step cannot look at them."""
    present = [batches for batches in data if batches is not None]
    if step.device.type == "cpu" and not step.options.compile:
        return
    with seeded(0, step.device), evaluating(objective.model), step.autocast():
        inputs = next(iter(present[0]), (None,))[0]
        if inputs is None:
            return
        output = call_model(objective.model, augment(inputs) if augment else inputs)
    for batches in present:
        batches.guard_targets(lambda target: objective.likelihood.check_target(output, target))


def refuse_copying(objective: Objective, inputs: Any, target: Tensor) -> None:
    """Refuse labels that equal the input tokens: a language model gets none to shift here."""
    likelihood = objective.likelihood
    tokens = inputs.get("input_ids") if isinstance(inputs, dict) else None
    if not isinstance(likelihood, CategoricalLikelihood) or likelihood.next_token or tokens is None:
        return
    is_scored = target != likelihood.ignore_index
    if (
        tokens.shape == target.shape
        and is_scored.any()
        and torch.equal(tokens[is_scored], target[is_scored])
    ):
        raise InputError(
            "the labels are the input tokens, so the model would learn to copy them; use "
            "CategoricalLikelihood(next_token=True)"
        )
