"""Scores of the predictive distribution on held-out data."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.elbo import Objective
from bayesnn.errors import InputError, overrides
from bayesnn.likelihoods import BernoulliLikelihood, CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.targets import is_ignored, matched_target
from bayesnn.likelihoods.weights import (
    Target,
    Weighted,
    aligned_weight,
    has_class_weights,
    values_of,
)
from bayesnn.predicting.batches import Batches, Data
from bayesnn.predicting.prompts import aligned_after_prompt
from bayesnn.predicting.scoring import scoring_batches, value_per_example
from bayesnn.sampling.draws import sample_outputs
from bayesnn.sampling.evaluating import evaluating
from bayesnn.training.checkpoint import Record

_SCORING = "log_prob", "distribution", "forward", "combine"


def validation_batches(objective: Objective, train: Batches, data: Data, size: int) -> Batches:
    name = value_per_example(objective.model, objective.likelihood, train)
    if name is not None:
        raise InputError(
            f"the likelihood's {name} belongs to the training examples, so it cannot score others; "
            "leave val_data out"
        )
    return scoring_batches(objective.model, objective.likelihood, data, size, takes_weights=True)


def validate(
    model: nn.Module, likelihood: Likelihood, batches: Batches, num_samples: int
) -> Record:
    nlls, hits = [], []
    with evaluating(model) as state:
        for inputs, given in batches:
            outputs = torch.cat(list(sample_outputs(model, [inputs], num_samples, state)))
            first, target = aligned_after_prompt(model, likelihood, outputs[0], given)
            if first.shape != outputs.shape[1:]:
                outputs = outputs[:, :, -first.shape[1] :]
            if isinstance(target, Weighted) or has_class_weights(likelihood):
                nlls.append(_weighted_nll(likelihood, outputs, target))
            else:
                nlls.append(_nll(likelihood, outputs, target))
            if isinstance(likelihood, CategoricalLikelihood):
                hits.append(_hits(likelihood, outputs, target))
    scores = {"val_nll": torch.cat(nlls).mean().item()}
    return scores | ({"val_accuracy": torch.cat(hits).mean().item()} if hits else {})


def _nll(likelihood: Likelihood, outputs: Tensor, target: Tensor) -> Tensor:
    """Of each example that has a target."""
    nll = _averaged_nll(likelihood, outputs, target)
    if isinstance(likelihood, BernoulliLikelihood):
        return _binary_nll(likelihood, outputs, target, nll)
    if not isinstance(likelihood, CategoricalLikelihood):
        return nll
    if likelihood.is_soft(outputs[0], target):
        soft = target.movedim(likelihood.class_dim, -1)
        return -likelihood.combine([outputs]).log_prob(soft).reshape(len(nll), -1).sum(1)
    labels = likelihood.aligned(matched_target(target, likelihood(outputs[0]).batch_shape))
    return _without_ignored(nll, labels == likelihood.ignore_index)


def _averaged_nll(likelihood: Likelihood, outputs: Tensor, target: Target) -> Tensor:
    log_probs = torch.stack([likelihood.log_prob(output, target) for output in outputs])
    return (math.log(len(outputs)) - log_probs.logsumexp(0)).flatten()


def _weighted_nll(likelihood: Likelihood, outputs: Tensor, target: Any) -> Tensor:
    """Of each example that is not masked. Weights apply after the draws are averaged."""
    if isinstance(likelihood, CategoricalLikelihood):
        logits = likelihood.combine([outputs]).log_probs.movedim(-1, likelihood.class_dim)
    elif isinstance(likelihood, BernoulliLikelihood):
        logits = likelihood.combine([outputs]).logits
    else:
        weight = aligned_weight(target.weight, likelihood(outputs[0]).batch_shape).float()
        largest = weight.reshape(len(weight), -1).amax(1)
        shares = (weight / aligned_weight(largest, weight.shape)).nan_to_num()
        nll = _averaged_nll(likelihood, outputs, Weighted(target.target, shares))
        return (largest * nll)[largest > 0]
    # Even odds cost something for any label that counts.
    counts = likelihood.log_prob(torch.zeros_like(logits), target) != 0
    return -likelihood.log_prob(logits, target)[counts]


def _hits(likelihood: CategoricalLikelihood, outputs: Tensor, target: Target) -> Tensor:
    """How right each guess is, where there is a label."""
    guess, labels = likelihood.combine([outputs]).probs.argmax(-1), values_of(target)
    is_kept = torch.ones_like(guess, dtype=torch.bool)
    if isinstance(target, Weighted):
        is_kept = aligned_weight(target.weight, guess.shape) != 0
    if likelihood.is_soft(outputs[0], labels):
        soft = labels.movedim(likelihood.class_dim, -1)
        return soft.gather(-1, guess.unsqueeze(-1)).squeeze(-1)[is_kept].float()
    labels = matched_target(labels, guess.shape).long().where(is_kept, likelihood.ignore_index)
    labels = likelihood.aligned(labels)
    return (guess == labels)[labels != likelihood.ignore_index].float()


def _binary_nll(
    likelihood: BernoulliLikelihood, outputs: Tensor, target: Tensor, nll: Tensor
) -> Tensor:
    """The NLL of each example that has a label. The prediction scores soft ones, as for classes."""
    ignored = is_ignored(target, likelihood.ignore_index)
    is_soft = ((target > 0) & (target < 1)).reshape(len(nll), -1).any(1)
    if is_soft.any() and not overrides(type(likelihood), BernoulliLikelihood, *_SCORING):
        scores = likelihood.combine([outputs]).log_prob(target, likelihood.ignore_index)
        nll = torch.where(is_soft, -scores.reshape(len(nll), -1).sum(1), nll)
    return _without_ignored(nll, ignored)


def _without_ignored(nll: Tensor, ignored: Tensor) -> Tensor:
    return nll[~ignored.reshape(len(nll), -1).all(1)]
