"""The draw and the KL: plain formulas in `reference`, and faster ways to the same numbers."""

from bayesnn.kernels.divergence import gaussian_kl, mixture_energy, total
from bayesnn.kernels.heap import reserve_heap
from bayesnn.kernels.linear import linear
from bayesnn.kernels.noise import draw, draw_each, standard_normal

__all__ = [
    "draw",
    "draw_each",
    "gaussian_kl",
    "linear",
    "mixture_energy",
    "reserve_heap",
    "standard_normal",
    "total",
]
