"""Posteriors and layers as earlier releases stored them."""

from torch import Tensor, nn

from bayesnn.layers.correlated import CorrelatedLayer
from bayesnn.posteriors import Posterior
from bayesnn.posteriors.correlated import KroneckerPosterior
from bayesnn.posteriors.trained_with import encode


def add_likelihood_kind(posterior: Posterior) -> None:
    """A format 1 pickle has `trained_with` as a plain attribute, or not at all."""
    kind = vars(posterior).pop("trained_with", None)
    posterior.register_buffer("likelihood_kind", encode(kind, posterior.mean))


def use_kronecker_posterior(layer: CorrelatedLayer, saved_mean: Tensor) -> None:
    """Format 1 has Kronecker factors for some models that now get a full covariance."""
    full = layer.posterior
    posterior = KroneckerPosterior(saved_mean.to(full.mean))
    posterior.train(layer.training)
    posterior.is_linearized = full.is_linearized
    posterior.is_drawn_on_outputs = isinstance(layer, nn.Linear) and not full.is_linearized
    layer.posterior, layer.start = posterior, 0
