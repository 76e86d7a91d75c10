"""Converting a torch model: to a Bayesian one, from one to another, and back."""

from bayesnn.convert.inspection import summary
from bayesnn.convert.model import bayesianize, to_deterministic
from bayesnn.convert.surgery import posterior_as_prior, prune

__all__ = ["bayesianize", "posterior_as_prior", "prune", "summary", "to_deterministic"]
