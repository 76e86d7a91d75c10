"""A model remembers its kind of likelihood, so that its outputs are never read as another's."""

import contextlib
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
from bayesnn.likelihoods.watch import watch_of
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.trained_with import OWN, TrainedWith

_CATEGORICAL = CategoricalLikelihood.__name__
_BUILT_IN = {kind.__name__ for kind in BUILT_IN}
# Pairs that give the output the same meaning, and differ only in their noise.
_SAME_OUTPUT = (
    {"GaussianLikelihood", "StudentTLikelihood"},
    {"PoissonLikelihood", "NegativeBinomialLikelihood"},
)
_FIX = "pass the one that it was trained with, such as trainer.likelihood"


def remember(model: nn.Module, likelihood: Likelihood) -> None:
    """Record the likelihood's kind on each posterior, where a copy or a state dict keeps it."""
    kind = _kind_of(likelihood)
    for _, posterior in named_posteriors(model):
        posterior.trained_with = kind
    likelihood.has_met_a_model = True
    watch_of(likelihood).restart()
    if _attached_to(model) is not None:
        attach(model, likelihood)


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
    likelihood.has_met_a_model = True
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
            raise InputError(
                f"the model was trained with a {_described(others[-1])}, so it needs a "
                f"likelihood; {_FIX} (for a run, use open_run(...).predict)"
            )
    else:
        likelihood = as_likelihood(likelihood)
        # A new head has no kind yet, and a shared backbone has that of its latest head.
        given = _kind_of(likelihood)
        others = [kind for kind in kinds if kind and _clash(kind, given)]
        if others and others == kinds and not likelihood.has_met_a_model:
            raise InputError(
                f"the model was trained with a {_described(others[-1])}, not a "
                f"{_described(given)}; {_FIX}"
            )
    watch_of(likelihood).flush()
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
        class_dim = None if kind["class_dim"] == -1 else kind["class_dim"]  # It may be the default.
        return CategoricalLikelihood(class_dim, next_token=next_token)
    without_noise = BernoulliLikelihood, PoissonLikelihood
    return next((base() for base in without_noise if base.__name__ == kind["name"]), None)


def _clash(trained: TrainedWith, given: TrainedWith) -> bool:
    names = {trained["name"], given["name"]}
    return trained != given and names <= _BUILT_IN and names not in _SAME_OUTPUT


def _described(kind: TrainedWith) -> str:
    name, class_dim = kind["name"], kind["class_dim"]
    return f"{name}(class_dim={class_dim})" if name == _CATEGORICAL else name
