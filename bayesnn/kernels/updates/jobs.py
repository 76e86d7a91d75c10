"""What a fused step is given. Every array is a contiguous float32 tensor on the CPU."""

from typing import NamedTuple

from torch import Tensor

from bayesnn.kernels.reference import AdamRates, NaturalRates


class Fusable(NamedTuple):
    """A posterior whose prior is N(centre + prior_mean, prior_std²)."""

    mean: Tensor
    log_std: Tensor
    centre: Tensor | None
    prior_mean: float
    prior_std: float


class AdamState(NamedTuple):
    step: Tensor
    first: Tensor
    second: Tensor
    kl_weight: float
    rates: AdamRates


class NaturalState(NamedTuple):
    steps: tuple[Tensor, Tensor]  # The mean's count, and the log std's.
    average: Tensor
    kl_weight: float
    rates: NaturalRates


# The mean's state comes before the log std's.
AdamJob = tuple[Fusable, AdamState, AdamState]
NaturalJob = tuple[Fusable, NaturalState]
