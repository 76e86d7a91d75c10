"""A fitted model as named tensors, and back."""

import copy

from torch import Tensor, nn

from bayesnn.convert.correlated import add_posteriors
from bayesnn.data.tables.known_groups import KnownGroups
from bayesnn.environment import seeded
from bayesnn.files import under
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import FitInfo, FittedModel
from bayesnn.pipeline.models import build_member
from bayesnn.pipeline.unusual import UnusualPhotos
from bayesnn.posteriors import named_posteriors


class MisfitError(Exception):
    """The tensors are not those of the model that the config builds."""


def tensors_of(fitted: FittedModel) -> dict[str, Tensor]:
    """The members' names begin with their numbers, and the other parts' with a word."""
    parts = {
        "": nn.ModuleList(fitted.members).state_dict(),
        "known.": tensors_of(fitted.known) if fitted.known else {},
        "known_groups.": fitted.known_groups.state_dict() if fitted.known_groups else {},
        "conformal.": fitted.conformal.state() if fitted.conformal else {},
        "unusual.": dict(zip(UnusualPhotos._fields, fitted.unusual or (), strict=False)),
    }
    return {prefix + name: value for prefix, part in parts.items() for name, value in part.items()}


def restored(
    config: RunConfig, info: FitInfo, tensors: dict[str, Tensor], model: nn.Module | None
) -> FittedModel:
    """`model` stands in for the config's own factory."""
    chosen = config.model_copy(update={"noise": info.noise})
    with seeded(0):  # Building a model draws numbers, which the caller's generator should not feel.
        members = [
            build_member(chosen, info.data_schema, copy.deepcopy(model), info.design)
            for _ in range(config.num_members)
        ]
    fitted = FittedModel(config, info, members)
    try:
        if info.structures:
            for member, structure in zip(members, info.structures, strict=True):
                add_posteriors(member.model, structure)
        weights = {name: tensor for name, tensor in tensors.items() if name[0].isdigit()}
        nn.ModuleList(members).eval().load_state_dict(weights)
    except (RuntimeError, AttributeError, KeyError, ValueError):
        raise MisfitError from None
    if info.num_prior_data:  # Format 1 left no mark on the prior itself.
        for _, posterior in named_posteriors(fitted.model):
            posterior.prior.mark_as_from_data()
    if info.known is not None:
        fitted.known = restored(config, info.known, under("known.", tensors), model)
        fitted.known_groups = KnownGroups(**under("known_groups.", tensors))
    if state := under("conformal.", tensors):
        from bayesnn.evaluation.conformal import Conformal  # Its package is slow to import.

        fitted.conformal = Conformal.from_state(state, is_regression=not info.data_schema.classes)
    if state := under("unusual.", tensors):
        fitted.unusual = UnusualPhotos(**state)
    return fitted
