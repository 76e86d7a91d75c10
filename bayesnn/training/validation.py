"""Scores of the predictive distribution on held-out data."""

from collections.abc import Iterable

import torch
from torch import nn

from bayesnn.errors import InputError
from bayesnn.likelihoods import Likelihood
from bayesnn.predicting.batches import (
    Batch,
    Batches,
    Data,
    aligned_after_prompt,
    scoring_batches,
    value_per_example,
)
from bayesnn.predicting.cutting import DEFAULT_BATCH_SIZE
from bayesnn.sampling.draws import sample_outputs
from bayesnn.sampling.evaluating import evaluating
from bayesnn.training.checkpoint import Record


def validation_batches(
    model: nn.Module, likelihood: Likelihood, train: Batches, data: Data
) -> Batches:
    name = value_per_example(model, likelihood, train)
    if name is not None:
        raise InputError(
            f"the likelihood's {name} belongs to the training examples, so it cannot score others; "
            "leave val_data out"
        )
    size = max(train.batch_size, DEFAULT_BATCH_SIZE)
    return scoring_batches(model, likelihood, data, size, takes_weights=True)


def validate(
    model: nn.Module, likelihood: Likelihood, batches: Iterable[Batch], num_samples: int
) -> Record:
    """`val_nll`, and for classes `val_accuracy`."""
    nlls, hits = [], []
    with evaluating(model) as state:
        for inputs, labels in batches:
            outputs = torch.cat(list(sample_outputs(model, [inputs], num_samples, state)))
            first, target = aligned_after_prompt(model, likelihood, outputs[0], labels)
            if first.shape != outputs.shape[1:]:
                outputs = outputs[:, :, -first.shape[1] :]
            nlls.append(likelihood.predictive_nll(outputs, target))
            if (is_right := likelihood.predictive_hits(outputs, target)) is not None:
                hits.append(is_right)
    scores = {"val_nll": torch.cat(nlls).mean().item()}
    return scores | ({"val_accuracy": torch.cat(hits).mean().item()} if hits else {})
