"""A model remembers its kind of likelihood, so that `predict` does not assume a wrong one."""

import warnings
from typing import Any

from torch import nn

from bayesnn.errors import InputError
from bayesnn.likelihoods import BUILT_IN, BernoulliLikelihood, CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.function import FunctionLikelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.targets import can_read
from bayesnn.posteriors import named_posteriors

_NOT_CLASSES = tuple(k for k in (*BUILT_IN, FunctionLikelihood) if k is not CategoricalLikelihood)
_BUILT_IN = {kind.__name__ for kind in BUILT_IN}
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
    if _attached_to(model) is not None:
        attach(model, likelihood)


def attach(model: nn.Module, likelihood: Likelihood) -> None:
    """Make it `model.likelihood`, but no child, which a `Sequential` would call."""
    likelihood.has_met_a_model = True
    if _attached_to(model) is not None or not hasattr(model, "likelihood"):
        vars(model)["likelihood"] = likelihood


def own_or_assumed(model: nn.Module, next_token: bool = False) -> Likelihood:
    """The model's own, or else categorical, unless a transformers config names another task."""
    if (attached := _attached_to(model)) is not None:
        return attached
    task = getattr(getattr(model, "config", None), "problem_type", None)
    if task == "regression":
        raise InputError(
            "the model's problem_type is regression; pass a likelihood such as GaussianLikelihood()"
        )
    if task == "multi_label_classification":
        return BernoulliLikelihood()
    return CategoricalLikelihood(next_token=next_token)


def _attached_to(model: nn.Module) -> Likelihood | None:
    found = vars(model).get("likelihood")
    return found if isinstance(found, Likelihood) else None


def given_or_default(model: nn.Module, likelihood: LikelihoodLike | None) -> Likelihood:
    """`likelihood`, the model's own, or a categorical one unless it was trained with another."""
    notes = [q.trained_with for _, q in named_posteriors(model) if q.trained_with]
    if likelihood is not None:
        likelihood = as_likelihood(likelihood)
        if notes and not likelihood.has_met_a_model:
            _warn_if_unsuited(likelihood, notes[-1])
        return likelihood
    if not notes or _attached_to(model) is not None:
        return own_or_assumed(model)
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


def _warn_if_unsuited(likelihood: Likelihood, note: dict[str, Any]) -> None:
    trained_name, class_dim = note["name"], note["class_dim"]
    name, log_std = type(likelihood).__name__, getattr(likelihood, "log_noise_std", None)
    if name != trained_name and {name, trained_name} <= _BUILT_IN:
        message = f"the model was trained with a {trained_name}, not a {name}"
    elif name == trained_name and getattr(likelihood, "class_dim", -1) != class_dim:
        message = f"the model was trained with class_dim={class_dim}"
    elif isinstance(log_std, nn.Parameter) and can_read(log_std) and not log_std.any():
        message = f"this {name} is new, so its noise_std is still the default of 1"
    else:
        return
    warnings.warn(f"{message}; {_FIX}", stacklevel=5)
