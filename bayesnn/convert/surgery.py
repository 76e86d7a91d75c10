"""Edits to trained posteriors."""

import copy

import torch
from torch import Tensor, nn

from bayesnn.convert.model import Model, copy_of
from bayesnn.errors import InputError, shown
from bayesnn.kernels.reference import at_least_float32
from bayesnn.posteriors import Posterior, require_posteriors


def posterior_as_prior(model: nn.Module) -> None:
    """Set each prior to a frozen copy of its posterior, to go on learning from new data.

    `certify` then needs the data that it was trained on so far, as `prior_data`.

    Args:
        model: a Bayesian model, which is changed in place.
    """
    posteriors = require_posteriors(model)
    priors = [posterior.to_prior() for posterior in posteriors]
    for posterior, prior in zip(posteriors, priors, strict=True):
        posterior.prior = prior
        posterior.prior.mark_as_from_data()


def precise_std(posterior: Posterior) -> Tensor:
    """The stds in at least float32, as a small one underflows in half precision."""
    if posterior.mean.dtype.itemsize >= 4:
        return posterior.std
    return copy.deepcopy(posterior).float().std


def signal_to_noise(posterior: Posterior) -> Tensor:
    """|mean| / std for each weight."""
    dtype = at_least_float32(posterior.mean.dtype)
    return (posterior.mean.to(dtype).abs() / precise_std(posterior)).detach()


@torch.no_grad()
def prune(model: Model, fraction: float) -> Model:
    """Zero the Bayesian weights that are lowest in |mean| / std.

    Args:
        model: a Bayesian model. The ranking runs over all of it, biases included.
        fraction: the share of its Bayesian weights to zero, from 0 to 1.

    Returns:
        A pruned copy.
    """
    if not 0 <= fraction <= 1:
        raise InputError(f"fraction must be from 0 to 1, got {shown(fraction)}")
    model = copy_of(model)
    posteriors = require_posteriors(model)
    ratios = [signal_to_noise(posterior).flatten().cpu() for posterior in posteriors]
    ranking = torch.cat(ratios).argsort(stable=True)
    is_pruned = torch.zeros(len(ranking), dtype=torch.bool)
    is_pruned[ranking[: round(fraction * len(ranking))]] = True
    for posterior, mask in zip(posteriors, is_pruned.split(list(map(len, ratios))), strict=True):
        posterior.prune_(mask.view(posterior.mean.shape).to(posterior.mean.device))
    return model
