"""Which of a model's weights are Bayesian, as plain values, and converting a plain model alike."""

import dataclasses
import itertools
from typing import Any

from torch import nn

from bayesnn.convert.correlated import Structure, add_posteriors
from bayesnn.convert.model import bayesianize, copy_of
from bayesnn.convert.selection import Slot, slots
from bayesnn.convert.standardize import add_input_scaling, scaled_layers
from bayesnn.errors import InputError
from bayesnn.layers.correlated import CorrelatedLayer
from bayesnn.layers.linearized import Linearized
from bayesnn.posteriors import (
    GaussianPosterior,
    GaussianPrior,
    LearnedPrior,
    Mixture,
    Posterior,
    ScaleMixturePrior,
    named_posteriors,
)
from bayesnn.posteriors.correlated import CorrelatedPosterior, FullPosterior
from bayesnn.posteriors.priors import RelevancePrior
from bayesnn.predicting.predictor import Ensemble

Blueprint = dict[str, Any]
# The state dict has their constants.
_PRIORS = (GaussianPrior(), LearnedPrior(), RelevancePrior(), ScaleMixturePrior(0.5, 1, 1))
_FIX = "give the Bayesian model, built as it was before training"


def blueprint_of(model: nn.Module) -> Blueprint:
    """All that a state dict does not say about the model's posteriors."""
    if isinstance(model, Mixture | Ensemble):
        key = "components" if isinstance(model, Mixture) else "members"
        return {key: [blueprint_of(network) for network in model]}
    first_names: dict[Any, str] = {}
    posteriors = {
        slot.name: _described(slot) | {"tied_to": first_names.setdefault(slot.value, slot.name)}
        for slot in slots(model)
        if isinstance(slot.value, Posterior) and not isinstance(slot.value, CorrelatedPosterior)
    }
    return {
        "posteriors": posteriors,
        "correlated": _structure_of(model),
        "scaled_inputs": scaled_layers(model),
    }


def built_from(given: nn.Module, blueprint: Blueprint | None) -> nn.Module:
    """A copy of `given` with these posteriors, ready for a state dict.

    For several networks, `given` is one of them, or all of them joined, which may be plain ones in
    an `Ensemble`. If it has posteriors already, they are kept.
    """
    for key, kind in ("components", Mixture), ("members", Ensemble):
        if blueprint and key in blueprint and not isinstance(given, kind):
            plain = given if isinstance(given, Ensemble) else itertools.repeat(given)
            return kind(map(built_from, plain, blueprint[key]))
    model = copy_of(given)
    for name, size in (blueprint or {}).get("scaled_inputs", {}).items():
        add_input_scaling(model.get_submodule(name), size)
    if isinstance(model, Ensemble) or any(named_posteriors(model)):
        return model
    if blueprint is None:
        raise InputError(
            "this folder is from a release that did not record the posteriors' places; give the "
            "Bayesian model, built as it was before training, and its likelihood="
        )
    wanted = blueprint["posteriors"]
    if structure := blueprint["correlated"]:
        try:
            add_posteriors(model, Structure(**structure))
        except AttributeError:
            layers = ", ".join(structure["layers"])
            raise InputError(f"the model lacks {layers}; give the one that was trained") from None
    if wanted:
        _convert(model, wanted)
    for name, described in blueprint_of(model)["posteriors"].items():
        if described != wanted.get(name):
            raise InputError(f"{name} had another posterior, or was tied otherwise; {_FIX}")
    return model


def _described(slot: Slot) -> dict[str, Any]:
    posterior: Any = slot.value
    floor = (
        posterior.prior.min_std if type(posterior.prior) in (LearnedPrior, RelevancePrior) else 0
    )
    return ({"min_std": floor} if floor else {}) | {
        "family": _name_of(posterior),
        "prior": _name_of(posterior.prior),
        "fixed_row": posterior.fixed_row,
        "estimator": getattr(slot.module, "estimator", "weight"),
    }


def _name_of(value: object) -> str:
    """A user's class keeps its module, so that it cannot pass for one of ours."""
    module, name = type(value).__module__, type(value).__name__
    return name if module.startswith("bayesnn.") else f"{module}.{name}"


def _structure_of(model: nn.Module) -> dict[str, Any] | None:
    layers = {name: m for name, m in model.named_modules() if isinstance(m, CorrelatedLayer)}
    if not layers:
        return None
    names = sorted(layers, key=lambda name: layers[name].start)
    posterior = layers[names[0]].posterior
    rank = len(posterior.log_std) if isinstance(posterior, FullPosterior) else None
    return dataclasses.asdict(Structure(tuple(names), rank, isinstance(model, Linearized)))


def _convert(model: nn.Module, wanted: dict[str, Any]) -> None:
    priors = {type(prior).__name__: prior for prior in _PRIORS}
    places = {slot.name: slot for slot in slots(model)}
    for name, entry in wanted.items():
        if name not in places:
            raise InputError(f"the model has no {name}; give the one that was trained")
        if entry["family"] != GaussianPosterior.__name__ or entry["prior"] not in priors:
            raise InputError(f"{name} had a {entry['family']} with a {entry['prior']}; {_FIX}")
        places[name].value.requires_grad_()
    bayesianize(model, include=list(wanted), inplace=True)
    for slot in slots(model):
        if entry := wanted.get(slot.name):
            posterior: Any = slot.value
            posterior.prior, posterior.fixed_row = priors[entry["prior"]], entry["fixed_row"]
            if isinstance(posterior.prior, LearnedPrior):
                posterior.prior = type(posterior.prior)(entry.get("min_std", 0))
            if hasattr(slot.module, "estimator"):
                slot.module.estimator = entry["estimator"]
