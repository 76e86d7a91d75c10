"""A model remembers its kind of likelihood, so that `predict` does not assume a wrong one."""

import warnings

from torch import nn

from bayesnn.errors import InputError
from bayesnn.likelihoods.base import Likelihood, require_likelihood
from bayesnn.likelihoods.bernoulli import BernoulliLikelihood
from bayesnn.likelihoods.categorical import CategoricalLikelihood
from bayesnn.likelihoods.gaussian import GaussianLikelihood, HeteroscedasticGaussianLikelihood
from bayesnn.posteriors import named_posteriors

_NOT_CLASSES = (BernoulliLikelihood, GaussianLikelihood, HeteroscedasticGaussianLikelihood)


def remember(model: nn.Module, likelihood: Likelihood) -> None:
    """Note the likelihood on each posterior, as plain values that any copy or pickle can carry."""
    note = {
        "name": type(likelihood).__name__,
        "has_classes": not isinstance(likelihood, _NOT_CLASSES),
        "class_dim": getattr(likelihood, "class_dim", -1),
    }
    for _, posterior in named_posteriors(model):
        posterior.trained_with = note


def given_or_default(model: nn.Module, likelihood: Likelihood | None) -> Likelihood:
    """`likelihood`, or else a categorical one, unless the model was trained with another."""
    if likelihood is not None:
        require_likelihood(likelihood)
        return likelihood
    notes = [q.trained_with for _, q in named_posteriors(model) if q.trained_with]
    if not notes:
        return CategoricalLikelihood()
    note = notes[-1]  # A backbone may also serve another head.
    message = (
        f"the model was trained with a {note['name']}, and without one its outputs are read as "
        "class logits; pass that likelihood (for a run, use open_run(...).predict)"
    )
    if not note["has_classes"]:
        raise InputError(message)
    if note["name"] != CategoricalLikelihood.__name__:
        warnings.warn(message, stacklevel=4)
    return CategoricalLikelihood(note["class_dim"])
