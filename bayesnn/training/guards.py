"""Precautions against training that would go wrong without a clear sign."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.elbo import Objective
from bayesnn.environment import seeded
from bayesnn.errors import InputError, overrides
from bayesnn.likelihoods import CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.deferred import DeferredCheck
from bayesnn.likelihoods.function import FunctionLikelihood
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.likelihoods.targets import IGNORE_INDEX
from bayesnn.likelihoods.weights import Target, Weighted, values_of
from bayesnn.predicting.batches import Batches
from bayesnn.predicting.cutting import can_shuffle
from bayesnn.predicting.scoring import keep_values_with_examples
from bayesnn.sampling.calls import call_model, cloned, to_device
from bayesnn.sampling.evaluating import evaluating, uncompiled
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


def keep_examples_intact(
    step: Step, objective: Objective, augment: Callable[[Any], Any] | None, batches: Batches
) -> None:
    """Train on the tensors whole and in order, where shuffled batches would be other data."""
    keep_values_with_examples(objective.model, objective.likelihood, batches)
    if batches.tensors is None:
        return
    is_one_batch = batches.world_size == batches.count(objective.num_data) == 1
    if is_one_batch and not batches.is_whole and _has_own_loss(objective):
        batches.is_whole = True  # It may hold a value per example, and shuffling gains nothing.
        return
    if not batches.is_whole and augment is None:
        with seeded(0, step.device), step.autocast():
            inputs = batches.tensors[0]
            batches.is_whole = not can_shuffle(objective.model, inputs, batches.batch_size)
    if batches.is_whole and len(values_of(batches.tensors[1])) > batches.batch_size:
        warnings.warn(
            "the rows of this data cannot be shuffled and cut, so each epoch is one step on all "
            "of them; to take smaller steps, give a DataLoader that makes whole batches",
            stacklevel=4,
        )


def guard_targets(
    step: Step, objective: Objective, augment: Callable[[Any], Any] | None, *data: Batches | None
) -> Callable[[], None]:
    """Check the labels outside the step, where a GPU or a compiled step cannot look at them.

    Missing ones are looked for everywhere, so that they are refused before the model has changed.
    A loss of the caller's own may mask them, and is left to do so. The result checks those that a
    loader has given on a device since its last call.
    """
    may_mask, likelihood = _has_own_loss(objective), objective.likelihood
    present = [batches for batches in data if batches is not None]
    is_complete = all(b.tensors is None or _is_plain_and_finite(b.tensors[1]) for b in present)
    if step.device.type == "cpu" and not step.options.compile and (is_complete or may_mask):
        return lambda: None
    with seeded(0, step.device), evaluating(objective.model), step.autocast():
        inputs = next(iter(present[0]), (None,))[0]
        if inputs is None:
            return lambda: None
        output = call_model(objective.model, cloned(augment(inputs) if augment else inputs))

    def check_on_host(values: Tensor, weight: Tensor | None) -> None:
        if weight is not None or not may_mask or values.isfinite().all():
            likelihood.check_values(output, values, weight)

    deferred = DeferredCheck(check_on_host)

    def check(target: Target) -> None:
        if not isinstance(target, Weighted):
            deferred(target, None)
            return
        for values, weight in likelihood.unmasked(output, to_device(target, output.device)):
            deferred(values, weight)

    for batches in present:
        batches.guard_targets(check)
    deferred.flush()
    return deferred.flush


def guard_output(step: Step, objective: Objective, inputs: Any) -> None:
    """Look at an output in eval mode, where no dropout hides a final softmax."""
    model = objective.model
    if not objective.likelihood.takes_logits:
        return
    with seeded(0, step.device), evaluating(model), step.autocast(), uncompiled():
        try:
            output = call_model(model, cloned(inputs))
        except Exception:  # The step will raise it, unless it is a fault of eval mode alone.
            return
        require_suitable_output(model, inputs, output, objective.likelihood, has_targets=True)


def refuse_copying(objective: Objective, inputs: Any, target: Tensor) -> None:
    """Refuse labels that equal the input tokens: a language model gets none to shift here."""
    likelihood = objective.likelihood
    is_known = isinstance(likelihood, CategoricalLikelihood | FunctionLikelihood)
    if not is_known or getattr(likelihood, "next_token", False):
        return
    if labels_are_tokens(inputs, target, getattr(likelihood, "ignore_index", IGNORE_INDEX)):
        raise InputError(
            "the labels are the input tokens, so the model would learn to copy them; use "
            "CategoricalLikelihood(next_token=True)"
        )


def labels_are_tokens(inputs: Any, target: Tensor, ignore_index: int = IGNORE_INDEX) -> bool | None:
    """Whether the labels that count are the `input_ids`. None if there are none to compare."""
    tokens = inputs.get("input_ids") if isinstance(inputs, dict) else None
    is_scored = target != ignore_index
    if tokens is None or tokens.shape != target.shape or not is_scored.any():
        return None
    return torch.equal(tokens[is_scored], target[is_scored])


def _is_plain_and_finite(target: Target) -> bool:
    return isinstance(target, Tensor) and bool(target.isfinite().all())


def _has_own_loss(objective: Objective) -> bool:
    is_ours = type(objective).__module__.startswith("bayesnn.")
    return not is_ours or overrides(type(objective.likelihood), Likelihood, "log_prob")
