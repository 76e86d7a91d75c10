"""The optimisers' steps: with the KL in one pass over a CPU's memory, or in few launches."""

from collections.abc import Sequence

from torch.autograd.graph import increment_version

from bayesnn.kernels import native
from bayesnn.kernels.updates import in_c, in_slices
from bayesnn.kernels.updates.jobs import AdamJob, NaturalJob


def fused_adam(jobs: Sequence[AdamJob]) -> float:
    """`reference.adam_step` in place, on each `.grad` plus the weighted KL's gradient.

    It returns the KL from before the step.
    """
    _mark_written(jobs)
    return in_c.adam(jobs) if native.available else sum(in_slices.adam(*job) for job in jobs)


def fused_natural(jobs: Sequence[NaturalJob]) -> float:
    """`reference.natural_step` in place, on each `.grad`. It returns the KL from before it."""
    _mark_written(jobs)
    return in_c.natural(jobs) if native.available else sum(in_slices.natural(*job) for job in jobs)


def _mark_written(jobs: Sequence[AdamJob | NaturalJob]) -> None:
    """Autograd then refuses a backward pass that saved the old values."""
    increment_version([tensor for job in jobs for tensor in (job[0].mean, job[0].log_std)])
