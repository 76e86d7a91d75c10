"""A likelihood's Fisher information, as a function of the output whose Jacobian is its root."""

import math

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from bayesnn.devices import cpu_fallback
from bayesnn.likelihoods import BernoulliLikelihood, CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.targets import is_ignored, matched_target

_SAMPLED_TARGETS = 16


def whitened(likelihood: Likelihood, output: Tensor, target: Tensor) -> Tensor:
    """z, of shape (examples, values), such that (dz/dw)ᵀ (dz/dw) is the Gauss–Newton matrix.

    The likelihood's own parameters must be frozen.
    """
    distribution = likelihood(output)
    if type(distribution) is Categorical:
        log_probs = distribution.logits.clamp_min(torch.finfo(distribution.logits.dtype).min)
        values = (log_probs.detach() / 2).exp() * log_probs
    elif type(distribution) is Bernoulli:
        logits = distribution.logits
        values = ((logits.sigmoid() * (-logits).sigmoid()).sqrt().detach() * logits)[..., None]
    elif type(distribution) is Normal:
        mean, std = distribution.loc, distribution.scale
        parts = [mean / std.detach()]
        if std.requires_grad:
            parts.append(math.sqrt(2) * std.log())
        values = torch.stack(parts, -1)
    else:  # The Fisher information is the variance of the score.
        with cpu_fallback(output.device):
            targets = distribution.sample((_SAMPLED_TARGETS,))
        scores = distribution.log_prob(targets)
        values = scores.movedim(0, -1) / math.sqrt(_SAMPLED_TARGETS)
    if (ignored := _ignored(likelihood, output, target, values.shape[:-1])) is not None:
        values = values.masked_fill(ignored[..., None], 0)
    return values.reshape(len(output), -1)


def _ignored(
    likelihood: Likelihood, output: Tensor, target: Tensor, shape: torch.Size
) -> Tensor | None:
    if isinstance(likelihood, BernoulliLikelihood):
        return is_ignored(matched_target(target, shape), likelihood.ignore_index)
    if isinstance(likelihood, CategoricalLikelihood) and not likelihood.is_soft(output, target):
        return likelihood.aligned(matched_target(target, shape).long()) == likelihood.ignore_index
    return None
