"""The KL of a whole model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bayesnn import kernels
from bayesnn.huggingface import detect
from bayesnn.posteriors.base import Posterior, require_posteriors
from bayesnn.posteriors.gaussian import GaussianPosterior
from bayesnn.posteriors.mixture import posteriors_by_component
from bayesnn.posteriors.priors import GaussianPrior
from bayesnn.posteriors.slot import watched


def kl_divergence(model: nn.Module) -> Tensor:
    """KL(q ‖ p) of all the model's weights, with each shared posterior counted once.

    It is a function of the parameters alone, so it needs no forward pass before it. For a
    `Mixture` it is the mean of the components' KLs, which is an upper bound.

    Args:
        model: a module that holds at least one posterior.

    Returns:
        A differentiable scalar, in nats.
    """
    components = posteriors_by_component(model)
    first = (components[0] or require_posteriors(model))[0]
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        if not first.slot.has_met_a_kl:
            detect.patch(model)  # A transformers model whose Bayesian layers were placed by hand.
        if first.mean.is_cpu:
            first.slot.heap = first.slot.heap or kernels.HeapReserve()
            first.slot.heap.renew()
    kls = [summed_kl(posteriors) for posteriors in components]
    return kls[0] if len(kls) == 1 else kernels.total(kls) / len(kls)


def summed_kl(posteriors: Sequence[Posterior]) -> Tensor:
    """The sum of each posterior's `kl()`. Plain Gaussian pairs share one call of the kernel."""
    kls, terms = [], []
    for q in posteriors:
        if type(q) is GaussianPosterior and type(q.prior) is GaussianPrior and q.fixed_row is None:
            terms.append(q.kl_term(q.prior))
        else:
            kls.append(q.kl())
    if terms:
        kls.append(kernels.gaussian_kl(*terms))
    return watched(kernels.total(kls), [q.slot for q in posteriors])
