"""The steps for lists of tensors on any device, in a few launches for each list."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from bayesnn._torch import each
from bayesnn.kernels.reference import AdamRates, NaturalRates, at_least_float32


def adam_step(
    params: list[Tensor],
    grads: list[Tensor],
    state: Sequence[list[Tensor]],
    rates: AdamRates,
    weight_decay: float = 0.0,
) -> None:
    """Torch's fused AdamW, in place. `state` lists the step counts, then each of the moments."""
    steps, firsts, seconds = state
    is_complex = params[0].is_complex()
    adam(
        params,
        grads,
        firsts,
        seconds,
        max_exp_avg_sqs=[],
        state_steps=steps,
        fused=not is_complex,
        foreach=False,
        has_complex=is_complex,
        lr=rates.lr,
        beta1=rates.beta1,
        beta2=rates.beta2,
        eps=rates.eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=True,
        amsgrad=False,
        maximize=False,
    )


def natural_std_step(log_stds: list[Tensor], grads: list[Tensor], rates: NaturalRates) -> None:
    """The first half of `reference.natural_step`, in place. It uses up the whole-loss `grads`."""
    u = [_precise(grad) for grad in grads]
    each.mul_(u, rates.scale)
    hastes, bounded = each.neg([_precise(log_std) for log_std in log_stds]), each.clamp_min(u, -1)
    each.add_(hastes, rates.narrow)
    each.clamp_min_(hastes, 0)
    each.clamp_max_([*hastes, *bounded], 1)
    each.mul_(hastes, rates.haste)
    each.mul_(u, rates.rho)
    each.addcmul_(u, hastes, bounded)
    each.addcmul_(u, u, u, 0.5)
    each.add_(u, 1)
    each.log_(u)  # Four times as fast as log1p.
    each.add_(log_stds, u, alpha=-0.5)


def natural_mean_step(
    means: list[Tensor], log_stds: list[Tensor], directions: list[Tensor], rates: NaturalRates
) -> None:
    """The second half, in place. It uses up `directions`: the averages plus the KL's gradients."""
    moves, stds = [_precise(d) for d in directions], each.exp([_precise(s) for s in log_stds])
    each.mul_(moves, stds)
    each.mul_(moves, stds)
    each.mul_(moves, rates.scale)
    each.clamp_min_(moves, -rates.clip)
    each.clamp_max_(moves, rates.clip)
    if isinstance(rates.lr, Tensor):  # `alpha` would read it back from the device.
        each.mul_(moves, rates.lr)
        each.sub_(means, moves)
    else:
        each.sub_(means, moves, alpha=rates.lr)


def _precise(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.to(at_least_float32(tensor.dtype))
