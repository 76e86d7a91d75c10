"""The KL of a whole model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bayesnn import kernels
from bayesnn.posteriors.base import Posterior, require_posteriors
from bayesnn.posteriors.mixture import mixture_in, posteriors_by_component
from bayesnn.posteriors.slot import witnessed


def kl_divergence(model: nn.Module) -> Tensor:
    """KL(q ‖ p) of all the model's weights, with each shared posterior counted once.

    It is a function of the parameters alone, so it needs no forward pass before it. For a
    `Mixture` it is the mean of the components' KLs, which is an upper bound.

    Args:
        model: a module that holds at least one posterior.

    Returns:
        A differentiable scalar, in nats.
    """
    posteriors = require_posteriors(model)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling() and posteriors[0].mean.is_cpu:
        posteriors[0].slot.heap = kernels.reserve_heap()
    if mixture_in(model) is None:
        return witnessed(summed_kl(posteriors), posteriors)
    each = [summed_kl(own) for own in posteriors_by_component(model)]
    return witnessed(kernels.total(each) / len(each), posteriors)


def summed_kl(posteriors: Sequence[Posterior]) -> Tensor:
    families: dict[type[Posterior], list[Posterior]] = {}
    for posterior in posteriors:
        families.setdefault(type(posterior), []).append(posterior)
    return kernels.total([t for family, own in families.items() for t in family.kl_terms(own)])
