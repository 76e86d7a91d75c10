"""Each posterior records the kind of likelihood that trained it, so that none misreads its outputs.

A kind is the name of a built-in likelihood, or "custom likelihood", with the classes' dimension.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator

from torch import nn

from bayesnn.errors import InputError, overrides
from bayesnn.huggingface import detect as hugging_face
from bayesnn.likelihoods.amounts import ZeroInflatedLikelihood
from bayesnn.likelihoods.base import Likelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.checks import flush_target_checks, loop_state, restart_loops
from bayesnn.likelihoods.classes import BernoulliLikelihood, CategoricalLikelihood
from bayesnn.likelihoods.counts import NegativeBinomialLikelihood, PoissonLikelihood
from bayesnn.likelihoods.gaussian import GaussianLikelihood, HeteroscedasticGaussianLikelihood
from bayesnn.likelihoods.student import StudentTLikelihood
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.trained_with import CUSTOM, UNCLEAR, TrainedWith, merged

BUILT_IN: tuple[type[Likelihood], ...] = (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticGaussianLikelihood,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
    StudentTLikelihood,
    ZeroInflatedLikelihood,
)
# Pairs that give the output the same meaning, and differ only in their noise.
_SAME_OUTPUT = (
    {"GaussianLikelihood", "StudentTLikelihood"},
    {"PoissonLikelihood", "NegativeBinomialLikelihood"},
)
_FIX = "pass the one that it was trained with, such as trainer.likelihood"


def record_kind(model: nn.Module, likelihood: Likelihood) -> None:
    """Record on each posterior that it has been fitted with this kind of likelihood."""
    kind = _kind_of(likelihood)
    for _, posterior in named_posteriors(model):
        posterior.trained_with, posterior.slot.likelihood = kind, likelihood


def last_likelihood(model: nn.Module) -> Likelihood | None:
    """The one that trained all of the model, if that was in this process and it is no copy."""
    last, *others = {posterior.slot.likelihood for _, posterior in named_posteriors(model)}
    if not others and isinstance(last, Likelihood) and _kinds_in(model) == [_kind_of(last)]:
        return last
    return None


def pair(model: nn.Module, likelihood: Likelihood) -> None:
    """Note that a loss or an optimiser uses it. It replaces an earlier kind at its first step."""
    hugging_face.patch(model)  # Its Bayesian layers may have been placed by hand.
    kind, posteriors = _kind_of(likelihood), [q for _, q in named_posteriors(model)]
    for posterior in posteriors:
        posterior.trained_with = merged(posterior.trained_with, kind)
    loop_state(likelihood).start(posteriors, kind)
    if _attached_to(model) is not None:
        attach(model, likelihood)


def mark_kind_unknown(model: nn.Module) -> None:
    """Note an optimiser that was given no likelihood, so that the recorded kind may be stale."""
    hugging_face.patch(model)
    posteriors = [q for _, q in named_posteriors(model)]
    restart_loops(posteriors)
    for posterior in posteriors:
        # Categorical is also what a model with no record gets.
        is_default = posterior.trained_with in (None, _kind_of(CategoricalLikelihood()))
        posterior.trained_with = None if is_default else UNCLEAR


@contextlib.contextmanager
def restore_kind_on_error(model: nn.Module, has_trained: Callable[[], bool]) -> Iterator[None]:
    """Restore the recorded kinds if a fit fails before its first update."""
    kinds = [(posterior, posterior.trained_with) for _, posterior in named_posteriors(model)]
    try:
        yield
    except Exception:
        for posterior, kind in [] if has_trained() else kinds:
            posterior.trained_with = kind
        raise


def attach(model: nn.Module, likelihood: Likelihood) -> None:
    """Set `model.likelihood` without making it a submodule, which a `Sequential` would call."""
    if _attached_to(model) is not None or not hasattr(model, "likelihood"):
        vars(model)["likelihood"] = likelihood


def default_likelihood(model: nn.Module, next_token: bool = False) -> Likelihood:
    """The attached or recorded likelihood; else that of a transformers task; else categorical."""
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


def resolve_likelihood(model: nn.Module, likelihood: LikelihoodLike | None) -> Likelihood:
    """The likelihood to predict with: the given one if it suits the model, or the default."""
    kinds = _kinds_in(model)
    if likelihood is None:
        likelihood = default_likelihood(model)
        others = [kind for kind in kinds if kind and kind != _kind_of(likelihood)]
        if others and _attached_to(model) is None:
            cause = f"was trained with a {others[-1]['name']}"
            cause = "has met more than one kind of loss" if others[-1] == UNCLEAR else cause
            raise InputError(
                f"the model {cause}, so it needs a likelihood; {_FIX} (for a run, give "
                "load(run) itself, and not its .model)"
            )
    else:
        likelihood = _with_class_dim(as_likelihood(likelihood), kinds)
        # A new head has no kind yet, and a shared backbone has that of its latest head.
        given = _kind_of(likelihood)
        others = [kind for kind in kinds if kind and _clash(kind, given)]
        is_paired = any(q in loop_state(likelihood).posteriors for _, q in named_posteriors(model))
        if others and others == kinds and not is_paired:
            raise InputError(
                f"the model was trained with a {others[-1]['name']}, not a "
                f"{given['name']}; {_FIX}. If it has been trained with this one since, say so "
                "with ELBOLoss(model, likelihood, num_data)"
            )
    flush_target_checks()
    return likelihood


def _attached_to(model: nn.Module) -> Likelihood | None:
    likelihood = vars(model).get("likelihood")
    return likelihood if isinstance(likelihood, Likelihood) else None


def _kind_of(likelihood: Likelihood) -> TrainedWith:
    """A subclass is of its base's kind, unless it reads the output in its own way."""
    reading = "distribution", "forward", "combine"
    bases = (base for base in BUILT_IN if not overrides(type(likelihood), base, *reading))
    name = next((base.__name__ for base in bases), CUSTOM)
    return TrainedWith(name=name, class_dim=getattr(likelihood, "class_dim", -1))


def _kinds_in(model: nn.Module) -> list[TrainedWith | None]:
    """The distinct kinds that the model's posteriors have recorded."""
    kinds = (posterior.trained_with for _, posterior in named_posteriors(model))
    pairs = dict.fromkeys(kind and (kind["name"], kind["class_dim"]) for kind in kinds)
    return [TrainedWith(name=pair[0], class_dim=pair[1]) if pair else None for pair in pairs]


def _rebuilt(kind: TrainedWith | None, next_token: bool) -> Likelihood | None:
    """The likelihood, if its kind says all that a prediction needs."""
    if kind is None:
        return None
    if kind["name"] == CategoricalLikelihood.__name__:
        return _with_class_dim(CategoricalLikelihood(next_token=next_token), [kind])
    without_noise = BernoulliLikelihood, PoissonLikelihood, ZeroInflatedLikelihood
    return next((base() for base in without_noise if base.__name__ == kind["name"]), None)


def _with_class_dim(likelihood: Likelihood, kinds: list[TrainedWith | None]) -> Likelihood:
    """Give a likelihood that has no `class_dim` the one from training. It is still checked."""
    dims = {kind["class_dim"] for kind in kinds if kind} - {-1}
    if len(dims) == 1 and getattr(likelihood, "is_class_dim_assumed", False):
        likelihood = copy.copy(likelihood)
        vars(likelihood)["class_dim"] = dims.pop()
    return likelihood


def _clash(trained: TrainedWith, given: TrainedWith) -> bool:
    names = {trained["name"], given["name"]}
    are_built_in = names <= {base.__name__ for base in BUILT_IN}
    return len(names) > 1 and are_built_in and names not in _SAME_OUTPUT
