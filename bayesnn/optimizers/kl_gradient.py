"""The two ways to a KL's gradient: inside the C kernel's step, or by autograd."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bayesnn import _torch
from bayesnn.kernels.dispatch import are_plain, takes_native_path
from bayesnn.kernels.updates import Fusable
from bayesnn.posteriors import GaussianPosterior, GaussianPrior, LearnedPrior, Posterior
from bayesnn.posteriors.kl import summed_kl
from bayesnn.sampling.evaluating import seeded_generators
from bayesnn.sampling.holds import holding

Group = dict[str, Any]


def kl_weight(group: Group) -> Any:
    return group["beta"] / group["num_data"]


def as_fusable(posterior: Posterior) -> Fusable | None:
    """The posterior as the C kernel takes it, or None if the kernel cannot step it."""
    if type(posterior) is not GaussianPosterior or posterior.fixed_row is not None:
        return None
    mean, log_std, prior = posterior.mean, posterior.log_std, posterior.prior
    grads = [grad for grad in (mean.grad, log_std.grad) if grad is not None]
    if (
        not are_plain(mean, log_std, *grads)
        or any(grad.is_sparse for grad in grads)
        or not takes_native_path(mean, log_std, *grads)
        or _torch.has_gradient_hooks(mean)
        or _torch.has_gradient_hooks(log_std)
    ):
        return None
    if type(prior) is LearnedPrior:  # At its optimum, the KL has no slope in the prior's std.
        return Fusable(mean, log_std, None, 0, prior.variance(posterior).sqrt().item())
    if type(prior) is not GaussianPrior:
        return None
    centre, std = prior.mean, prior.std
    if std.ndim or centre.requires_grad or std.requires_grad:
        return None
    if not centre.ndim:
        return Fusable(mean, log_std, None, centre.item(), std.item())
    is_whole = centre.shape == mean.shape and takes_native_path(centre)
    return Fusable(mean, log_std, centre, 0, std.item()) if is_whole else None


def kl_and_gradients(
    posteriors: Sequence[Posterior], group_of: Mapping[Tensor, Group]
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """The posteriors' KL, and its weighted gradient in each of their parameters in `group_of`.

    Each gradient is a new tensor, laid out as its parameter is, for the caller to write into.
    """
    by_weight: dict[Any, list[Tensor]] = {}
    for tensor in dict.fromkeys(t for q in posteriors for t in q.parameters() if t in group_of):
        group = group_of[tensor]
        by_weight.setdefault((group["beta"], group["num_data"]), []).append(tensor)
    with torch.enable_grad():
        kl = summed_kl(posteriors)
        losses = [(kl * (beta / num_data)).requires_grad_() for beta, num_data in by_weight]
    found: dict[Tensor, Tensor] = {}
    for loss, tensors in zip(losses, by_weight.values(), strict=True):
        keep, taken = loss is not losses[-1], set()
        grads = torch.autograd.grad(loss, tensors, retain_graph=keep, materialize_grads=True)
        for tensor, grad in zip(tensors, grads, strict=True):
            is_usable = grad.stride() == tensor.stride() and grad not in taken
            found[tensor] = grad if is_usable else torch.empty_like(tensor).copy_(grad)
            taken.add(grad)
    return kl.detach(), found


@contextlib.contextmanager
def same_noise_on_every_rank(posteriors: Sequence[Posterior], steps: Any) -> Iterator[None]:
    """DDP does not average a gradient made in the step, so a sampled KL would split the ranks."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not is_distributed or all(q.has_exact_kl for q in posteriors):
        yield
        return
    unheld = holding([(posterior, None) for posterior in posteriors])
    with unheld, seeded_generators(int(steps), posteriors[0].mean.device):
        yield
