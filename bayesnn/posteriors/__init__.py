"""The families of posterior, the priors, and the KL of each pair."""

from bayesnn.posteriors.base import Posterior, named_posteriors, require_posteriors
from bayesnn.posteriors.gaussian import GaussianPosterior, RelativeStd
from bayesnn.posteriors.kl import kl_divergence
from bayesnn.posteriors.mixture import Mixture
from bayesnn.posteriors.priors import (
    CenteredPrior,
    GaussianPrior,
    LearnedPrior,
    Prior,
    ScaleMixturePrior,
    register_kl,
)

__all__ = [
    "CenteredPrior",
    "GaussianPosterior",
    "GaussianPrior",
    "LearnedPrior",
    "Mixture",
    "Posterior",
    "Prior",
    "RelativeStd",
    "ScaleMixturePrior",
    "kl_divergence",
    "named_posteriors",
    "register_kl",
    "require_posteriors",
]
