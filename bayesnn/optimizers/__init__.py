"""Optimisers that hold the KL, so that the caller's loss is the mean NLL alone."""

from bayesnn.optimizers.adam import ELBOAdam
from bayesnn.optimizers.natural import NaturalGradient

__all__ = ["ELBOAdam", "NaturalGradient"]
