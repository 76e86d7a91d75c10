"""Scores of the predictive distribution on held-out data."""

import math

import torch
from torch import nn

from bayesnn.inference.batches import Batches
from bayesnn.likelihoods import CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.targets import matched_target
from bayesnn.sampling.draws import sample_outputs
from bayesnn.sampling.evaluating import evaluating
from bayesnn.training.checkpoint import Record


def validate(
    model: nn.Module, likelihood: Likelihood, batches: Batches, num_samples: int
) -> Record:
    nlls, hits = [], []
    with evaluating(model):
        for inputs, target in batches:
            outputs = torch.cat(list(sample_outputs(model, [inputs], num_samples)))
            log_probs = torch.stack([likelihood.log_prob(output, target) for output in outputs])
            nlls.append((math.log(num_samples) - log_probs.logsumexp(0)).flatten())
            if isinstance(likelihood, CategoricalLikelihood):
                guess = likelihood.combine([outputs]).probs.argmax(-1)
                labels = likelihood.aligned(matched_target(target, guess.shape).long())
                hits.append((guess == labels)[labels != likelihood.ignore_index])
    scores = {"val_nll": torch.cat(nlls).mean().item()}
    return scores | ({"val_accuracy": torch.cat(hits).float().mean().item()} if hits else {})
