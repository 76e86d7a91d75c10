"""The two ways to a KL's gradient: inside a fused step, or by autograd."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bayesnn import _torch
from bayesnn.kernels.dispatch import are_float_arrays, are_plain
from bayesnn.kernels.updates.jobs import Fusable
from bayesnn.posteriors import GaussianPosterior, GaussianPrior, LearnedPrior, Posterior
from bayesnn.posteriors.kl import summed_kl
from bayesnn.posteriors.priors import DistributionPrior, ScaleMixturePrior
from bayesnn.sampling.evaluating import seeded_generators
from bayesnn.sampling.holds import holding

Group = dict[str, Any]

_BUILT_IN_PRIORS = (GaussianPrior, LearnedPrior, ScaleMixturePrior, DistributionPrior)
_WEIGHTS_PER_BATCH = 2**25


def kl_weight(group: Group) -> Any:
    return group["beta"] / group["num_data"]


def as_fusable(posterior: Any) -> Fusable | None:
    """A separable posterior as a fused step takes it, or None if that cannot step it."""
    if posterior.fixed_row is not None:
        return None
    mean, log_std, prior = posterior.mean, posterior.log_std, posterior.prior
    if not are_plain(mean, log_std) or not are_float_arrays(mean, log_std, mean.grad, log_std.grad):
        return None
    if _torch.has_gradient_hooks(mean) or _torch.has_gradient_hooks(log_std):
        return None
    if type(prior) is LearnedPrior:  # At its optimum, the KL has no slope in the prior's std.
        centre, std = mean.new_zeros(()), prior.variance(posterior).sqrt()
    elif type(prior) is GaussianPrior:
        centre, std = prior.mean, prior.std
    else:
        return None
    # Its square and that square's inverse must fit in float32.
    if std.ndim or not 1e-18 < (prior_std := std.item()) < 1e18:
        return None
    if not centre.ndim:
        return Fusable(mean, log_std, None, centre.item(), prior_std)
    is_whole = centre.shape == mean.shape and are_float_arrays(centre)
    return Fusable(mean, log_std, centre, 0, prior_std) if is_whole else None


def are_separable(posteriors: Sequence[Posterior]) -> bool:
    """Whether each KL is known to depend only on a mean and a log std that no other one has."""
    owned = set()
    for posterior in posteriors:
        prior = posterior.prior
        is_built_in = type(posterior) is GaussianPosterior and type(prior) in _BUILT_IN_PRIORS
        if not is_built_in or _torch.parameter_table(prior):
            return False
        owned |= {id(posterior.mean), id(posterior.log_std)}
    return len(owned) == 2 * len(posteriors)


def in_batches(posteriors: Sequence[Posterior]) -> Iterator[list[Posterior]]:
    """Runs of posteriors whose KL gradients may take up memory at once."""
    batch, size = [], 0
    for posterior in posteriors:
        batch.append(posterior)
        size += posterior.mean.numel()
        if size >= _WEIGHTS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def kl_and_gradients(
    posteriors: Sequence[Posterior], group_of: Mapping[Tensor, Group]
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """The posteriors' KL, and its weighted gradient in those of `group_of` that it depends on.

    Each gradient is a new tensor, laid out as its parameter is, for the caller to write into.
    """
    by_weight: dict[Any, list[Tensor]] = {}
    for tensor, group in group_of.items():
        by_weight.setdefault((group["beta"], group["num_data"]), []).append(tensor)
    with torch.enable_grad():
        kl = summed_kl(posteriors)
        losses = [(kl * (beta / num_data)).requires_grad_() for beta, num_data in by_weight]
    found: dict[Tensor, Tensor] = {}
    for loss, tensors in zip(losses, by_weight.values(), strict=True):
        keep, taken = loss is not losses[-1], set()
        grads = torch.autograd.grad(loss, tensors, retain_graph=keep, allow_unused=True)
        for tensor, grad in zip(tensors, grads, strict=True):
            if grad is not None:
                is_usable = grad.stride() == tensor.stride() and grad not in taken
                found[tensor] = grad if is_usable else torch.empty_like(tensor).copy_(grad)
                taken.add(grad)
    return kl.detach(), found


@contextlib.contextmanager
def same_noise_on_every_rank(posteriors: Sequence[Posterior], state: Any) -> Iterator[None]:
    """DDP does not average a gradient made in the step, so a sampled KL would split the ranks."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not is_distributed or all(q.has_exact_kl for q in posteriors):
        yield
        return
    counts = (state.get(p, {}).get("step") for q in posteriors for p in q.parameters())
    steps = next((count for count in counts if count is not None), 0)
    unheld = holding([(posterior, None) for posterior in posteriors])
    with unheld, seeded_generators(int(steps), posteriors[0].mean.device):
        yield
