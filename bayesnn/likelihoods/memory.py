"""A model remembers its kind of likelihood, so that `predict` does not assume a wrong one."""

import warnings

from torch import nn

from bayesnn.errors import InputError
from bayesnn.likelihoods.base import Likelihood, require_likelihood
from bayesnn.likelihoods.bernoulli import BernoulliLikelihood
from bayesnn.likelihoods.categorical import CategoricalLikelihood
from bayesnn.likelihoods.gaussian import GaussianLikelihood, HeteroscedasticGaussianLikelihood
from bayesnn.likelihoods.targets import can_read
from bayesnn.posteriors import named_posteriors

_NOT_CLASSES = (BernoulliLikelihood, GaussianLikelihood, HeteroscedasticGaussianLikelihood)
_BUILT_IN = {kind.__name__ for kind in (CategoricalLikelihood, *_NOT_CLASSES)}
_FIX = "pass the one that it was trained with, such as trainer.likelihood"


def remember(model: nn.Module, likelihood: Likelihood) -> None:
    """Note the likelihood on each posterior, as plain values that any copy or pickle can carry."""
    note = {
        "name": type(likelihood).__name__,
        "has_classes": not isinstance(likelihood, _NOT_CLASSES),
        "class_dim": getattr(likelihood, "class_dim", -1),
    }
    for _, posterior in named_posteriors(model):
        posterior.trained_with = note
    likelihood.has_met_a_model = True


def given_or_default(model: nn.Module, likelihood: Likelihood | None) -> Likelihood:
    """`likelihood`, or else a categorical one, unless the model was trained with another."""
    notes = [q.trained_with for _, q in named_posteriors(model) if q.trained_with]
    if likelihood is not None:
        require_likelihood(likelihood)
        if notes and not likelihood.has_met_a_model:
            _warn_if_unsuited(likelihood, notes[-1]["name"])
        return likelihood
    if not notes:
        return CategoricalLikelihood()
    note = notes[-1]  # A backbone may also serve another head.
    message = (
        f"the model was trained with a {note['name']}, and without one its outputs are read as "
        f"class logits; {_FIX} (for a run, use open_run(...).predict)"
    )
    if not note["has_classes"]:
        raise InputError(message)
    if note["name"] != CategoricalLikelihood.__name__:
        warnings.warn(message, stacklevel=4)
    return CategoricalLikelihood(note["class_dim"])


def _warn_if_unsuited(likelihood: Likelihood, trained_name: str) -> None:
    name, log_std = type(likelihood).__name__, getattr(likelihood, "log_noise_std", None)
    if name != trained_name and {name, trained_name} <= _BUILT_IN:
        message = f"the model was trained with a {trained_name}, not a {name}"
    elif isinstance(log_std, nn.Parameter) and can_read(log_std) and not log_std.any():
        message = f"this {name} is new, so its noise_std is still the default of 1"
    else:
        return
    warnings.warn(f"{message}; {_FIX}", stacklevel=5)
