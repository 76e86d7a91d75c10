"""The draw, the KL and the optimisers' updates.

`reference` has the plain formulas. The other modules give the same numbers faster: by the C kernel
on a CPU, or in few launches on a device. benchmarks/fast_paths.py measures what each path gains.
"""

from bayesnn.kernels.divergence import gaussian_kl, mixture_energy, relevance_kl, total
from bayesnn.kernels.heap import HeapReserve
from bayesnn.kernels.linear import linear
from bayesnn.kernels.noise import (
    Noise,
    draw,
    draw_together,
    lazy_normal,
    noise_values,
    standard_normal,
)

__all__ = [
    "HeapReserve",
    "Noise",
    "draw",
    "draw_together",
    "gaussian_kl",
    "lazy_normal",
    "linear",
    "mixture_energy",
    "noise_values",
    "relevance_kl",
    "standard_normal",
    "total",
]
