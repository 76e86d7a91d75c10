"""Scores of the predictive distribution on held-out data."""

import math

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError, overrides
from bayesnn.inference.batches import Batches, Data
from bayesnn.inference.objectives import Objective
from bayesnn.inference.scoring import scoring_batches, value_per_example
from bayesnn.likelihoods import BernoulliLikelihood, CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.targets import is_ignored, matched_target
from bayesnn.likelihoods.weights import (
    Target,
    Weighted,
    aligned_weight,
    has_class_weights,
    values_of,
)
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
    with evaluating(model):
        for inputs, target in batches:
            outputs = torch.cat(list(sample_outputs(model, [inputs], num_samples)))
            log_probs = torch.stack([likelihood.log_prob(output, target) for output in outputs])
            nll = (math.log(len(outputs)) - log_probs.logsumexp(0)).flatten()
            if isinstance(target, Weighted) or has_class_weights(likelihood):
                hits += _weighted_hits(likelihood, outputs, target)
            elif isinstance(likelihood, CategoricalLikelihood):
                nll, correct = _class_scores(likelihood, outputs, target, nll)
                hits.append(correct)
            elif isinstance(likelihood, BernoulliLikelihood):
                nll = _binary_nll(likelihood, outputs, target, nll)
            nlls.append(nll)
    scores = {"val_nll": torch.cat(nlls).mean().item()}
    return scores | ({"val_accuracy": torch.cat(hits).mean().item()} if hits else {})


def _class_scores(
    likelihood: CategoricalLikelihood, outputs: Tensor, target: Tensor, nll: Tensor
) -> tuple[Tensor, Tensor]:
    """The NLL of each example that has a label, and how right each guess is."""
    prediction = likelihood.combine([outputs])
    guess = prediction.probs.argmax(-1)
    if likelihood.is_soft(outputs[0], target):
        soft = target.movedim(likelihood.class_dim, -1)
        nll = -prediction.log_prob(soft).reshape(len(nll), -1).sum(1)
        return nll, soft.gather(-1, guess.unsqueeze(-1)).flatten().float()
    labels = likelihood.aligned(matched_target(target, guess.shape).long())
    ignored = labels == likelihood.ignore_index
    return _without_ignored(nll, ignored), (guess == labels)[~ignored].float()


def _weighted_hits(likelihood: Likelihood, outputs: Tensor, target: Target) -> list[Tensor]:
    """How right each guess of a class is, where the label is hard and is not masked."""
    labels = values_of(target)
    if not isinstance(likelihood, CategoricalLikelihood) or likelihood.is_soft(outputs[0], labels):
        return []
    if isinstance(target, Weighted):
        is_masked = aligned_weight(target.weight, labels.shape) == 0
        labels = labels.long().masked_fill(is_masked, likelihood.ignore_index)
    return [_class_scores(likelihood, outputs, labels, labels.new_zeros(len(labels)))[1]]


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
