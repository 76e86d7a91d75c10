"""A model remembers its kind of likelihood, so that its outputs are never read as another's."""

import contextlib
import copy
from collections.abc import Callable, Iterator

from torch import nn

from bayesnn.errors import InputError, overrides
from bayesnn.likelihoods import (
    BUILT_IN,
    BernoulliLikelihood,
    CategoricalLikelihood,
    Likelihood,
    PoissonLikelihood,
)
from bayesnn.likelihoods.function import LikelihoodLike, as_likelihood
from bayesnn.likelihoods.watch import finish_checks, restart_watches, watch_of
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.trained_with import OWN, UNCLEAR, TrainedWith, merged

_CATEGORICAL = CategoricalLikelihood.__name__
_BUILT_IN = {kind.__name__ for kind in BUILT_IN}
# Pairs that give the output the same meaning, and differ only in their noise.
_SAME_OUTPUT = (
    {"GaussianLikelihood", "StudentTLikelihood"},
    {"PoissonLikelihood", "NegativeBinomialLikelihood"},
)
_FIX = "pass the one that it was trained with, such as trainer.likelihood"


def remember(model: nn.Module, likelihood: Likelihood) -> None:
    """Record on each posterior that it has been fitted with this kind of likelihood."""
    kind = _kind_of(likelihood)
    for _, posterior in named_posteriors(model):
        posterior.trained_with = kind


def pair(model: nn.Module, likelihood: Likelihood) -> None:
    """For a loss or an optimiser. Only a step shows that it replaces an earlier kind."""
    kind, posteriors = _kind_of(likelihood), [q for _, q in named_posteriors(model)]
    for posterior in posteriors:
        posterior.trained_with = merged(posterior.trained_with, kind)
    watch_of(likelihood).start(posteriors, kind)
    if _attached_to(model) is not None:
        attach(model, likelihood)


def pair_with_any_loss(model: nn.Module) -> None:
    """For an optimiser that is told no likelihood, after which the recorded one may be outdated."""
    posteriors = [q for _, q in named_posteriors(model)]
    restart_watches(posteriors)
    for posterior in posteriors:
        # With no record, the default is the same as with that one.
        is_default = posterior.trained_with in (None, _kind_of(CategoricalLikelihood()))
        posterior.trained_with = None if is_default else UNCLEAR


@contextlib.contextmanager
def forgotten_if_refused(model: nn.Module, has_trained: Callable[[], bool]) -> Iterator[None]:
    """A fit that fails before its first update leaves the model with the kind that it had."""
    kinds = [(posterior, posterior.trained_with) for _, posterior in named_posteriors(model)]
    try:
        yield
    except Exception:
        for posterior, kind in [] if has_trained() else kinds:
            posterior.trained_with = kind
        raise


def attach(model: nn.Module, likelihood: Likelihood) -> None:
    """Make it `model.likelihood`, but no child, which a `Sequential` would call."""
    if _attached_to(model) is not None or not hasattr(model, "likelihood"):
        vars(model)["likelihood"] = likelihood


def own_or_assumed(model: nn.Module, next_token: bool = False) -> Likelihood:
    """The model's own, or else categorical, unless a transformers config names another task."""
    if (attached := _attached_to(model)) is not None:
        return attached
    kinds = _kinds_in(model)
    if len(kinds) == 1 and (rebuilt := _rebuilt(kinds[0], next_token)) is not None:
        return rebuilt
    task = getattr(getattr(model, "config", None), "problem_type", None)
    if task == "regression":
        raise InputError(
            "the model's problem_type is regression; pass a likelihood such as GaussianLikelihood()"
        )
    if task == "multi_label_classification":
        return BernoulliLikelihood()
    return CategoricalLikelihood(next_token=next_token)


def given_or_default(model: nn.Module, likelihood: LikelihoodLike | None) -> Likelihood:
    """The likelihood to predict with: the one given if it suits the model, or the model's own."""
    kinds = _kinds_in(model)
    if likelihood is None:
        likelihood = own_or_assumed(model)
        others = [kind for kind in kinds if kind and kind != _kind_of(likelihood)]
        if others and _attached_to(model) is None:
            cause = f"was trained with a {others[-1]['name']}"
            cause = "has met more than one kind of loss" if others[-1] == UNCLEAR else cause
            raise InputError(
                f"the model {cause}, so it needs a likelihood; {_FIX} (for a run, use "
                "open_run(...).predict)"
            )
    else:
        likelihood = _with_class_dim(as_likelihood(likelihood), kinds)
        # A new head has no kind yet, and a shared backbone has that of its latest head.
        given = _kind_of(likelihood)
        others = [kind for kind in kinds if kind and _clash(kind, given)]
        has_met = any(q in watch_of(likelihood).posteriors for _, q in named_posteriors(model))
        if others and others == kinds and not has_met:
            raise InputError(
                f"the model was trained with a {others[-1]['name']}, not a "
                f"{given['name']}; {_FIX}. If it has been trained with this one since, say so "
                "with ELBOLoss(model, likelihood, num_data)"
            )
    finish_checks()
    return likelihood


def _attached_to(model: nn.Module) -> Likelihood | None:
    found = vars(model).get("likelihood")
    return found if isinstance(found, Likelihood) else None


def _kind_of(likelihood: Likelihood) -> TrainedWith:
    """A subclass is of its base's kind, unless it reads the output in its own way."""
    reading = "distribution", "forward", "combine"
    bases = (base for base in BUILT_IN if not overrides(type(likelihood), base, *reading))
    name = next((base.__name__ for base in bases), OWN)
    return TrainedWith(name=name, class_dim=getattr(likelihood, "class_dim", -1))


def _kinds_in(model: nn.Module) -> list[TrainedWith | None]:
    """Each different kind once."""
    kinds = (posterior.trained_with for _, posterior in named_posteriors(model))
    pairs = dict.fromkeys(kind and (kind["name"], kind["class_dim"]) for kind in kinds)
    return [TrainedWith(name=pair[0], class_dim=pair[1]) if pair else None for pair in pairs]


def _rebuilt(kind: TrainedWith | None, next_token: bool) -> Likelihood | None:
    """The likelihood, if its kind says all that a prediction needs."""
    if kind is None:
        return None
    if kind["name"] == _CATEGORICAL:
        return _with_class_dim(CategoricalLikelihood(next_token=next_token), [kind])
    without_noise = BernoulliLikelihood, PoissonLikelihood
    return next((base() for base in without_noise if base.__name__ == kind["name"]), None)


def _with_class_dim(likelihood: Likelihood, kinds: list[TrainedWith | None]) -> Likelihood:
    """One that was given no `class_dim` takes that of training, which is still an assumption."""
    dims = {kind["class_dim"] for kind in kinds if kind} - {-1}
    if len(dims) == 1 and getattr(likelihood, "is_class_dim_assumed", False):
        likelihood = copy.copy(likelihood)
        vars(likelihood)["class_dim"] = dims.pop()
    return likelihood


def _clash(trained: TrainedWith, given: TrainedWith) -> bool:
    names = {trained["name"], given["name"]}
    return len(names) > 1 and names <= _BUILT_IN and names not in _SAME_OUTPUT
