"""`bayesianize`, and its inverse."""

import copy
from typing import Any, TypeVar

from torch import nn

from bayesnn import _torch
from bayesnn.convert.classes import become_bayesian, become_plain
from bayesnn.convert.selection import EMBEDDINGS, Selectors, select
from bayesnn.errors import InputError
from bayesnn.huggingface import detect as hugging_face
from bayesnn.layers.affine import AffineLayer
from bayesnn.layers.base import BayesianModule
from bayesnn.layers.estimators import Estimator, require_estimator
from bayesnn.layers.linearized import Linearized
from bayesnn.posteriors import GaussianPosterior, Posterior, RelativeStd, named_posteriors
from bayesnn.posteriors.gaussian import InitStd
from bayesnn.posteriors.mixture import refuse_mixture
from bayesnn.posteriors.priors import PriorLike
from bayesnn.sampling.calls import tensors_in
from bayesnn.sampling.one_draw import OneDrawPerCall

Model = TypeVar("Model", bound=nn.Module)


def bayesianize(
    model: Model,
    *,
    prior: PriorLike = None,
    init_std: InitStd = RelativeStd(),  # noqa: B008  # It is immutable.
    estimator: Estimator = "weight",
    include: Selectors = None,
    exclude: Selectors = None,
    inplace: bool = False,
) -> Model:
    """Make a Bayesian copy of a model, with its weights as the means.

    By default it converts linear, convolutional, embedding, attention and recurrent modules.
    Frozen parameters stay deterministic. Each call of the result uses one draw of each weight.

    Args:
        model: any module. It is left as it is, unless `inplace`.
        prior: N(0, 1) by default. `CenteredPrior` centres it on the model's weights.
        init_std: a number, or `RelativeStd`. The default, 0.2% of each weight's size, keeps a
            pretrained model's predictions close to what they were.
        estimator: for torch's own linear and convolutional layers; the others sample weights.
            `"local"` and `"flipout"` draw anew at each use, so they do not suit a layer that
            the model calls in a loop.
        include: convert only these, of whatever kind: a name or glob pattern, a module type, a
            predicate of `(name, module)`, or a list of them. A module stands for all inside it.
        exclude: leave these, given in the same way.
        inplace: convert `model` itself, which saves the memory of a copy.

    Returns:
        A model with the same `forward`, inputs and outputs.
    """
    require_estimator(estimator)
    require_convertible(model, "bayesianize")
    model = model if inplace else copy_of(model)
    chosen = select(model, include, exclude)
    if not chosen and not any(named_posteriors(model)):
        raise InputError(
            "there is nothing to convert: no selected parameter is trainable and of a known "
            "kind. summary(model) gives the reasons, and include=... adds other kinds"
        )
    # All that can fail comes before the first change to the model.
    posteriors: dict[object, Posterior] = {}  # By parameter, so that tied weights share one.
    for slot in chosen:
        if isinstance(slot.value, nn.Parameter) and slot.value not in posteriors:
            posteriors[slot.value] = GaussianPosterior(slot.value, prior=prior, init_std=init_std)
        if isinstance(slot.module, EMBEDDINGS) and slot.attribute == "weight":
            _adapt_to_embedding(posteriors[slot.value], slot.module, slot.name)
    # Flipout treats the first dimension as the batch, so it fails where time comes first.
    is_time_first = any(getattr(m, "batch_first", None) is False for m in model.modules())
    dense_estimator = "weight" if estimator == "flipout" and is_time_first else estimator
    for slot in chosen:
        module: Any = slot.module
        names = [other.attribute for other in chosen if other.module is module]
        become_bayesian(
            module, names, dense_estimator if isinstance(module, nn.Linear) else estimator
        )
        module.replace_parameter(slot.attribute, posteriors[slot.value])
    OneDrawPerCall.remove_from(model)
    if not isinstance(model, AffineLayer):
        OneDrawPerCall().install(model)
    hugging_face.patch(model)
    return model


def to_deterministic(model: Model) -> Model:
    """Make a plain torch copy of a Bayesian model.

    Args:
        model: built from Bayesian layers, or by `bayesianize` or `fit_posterior`.

    Returns:
        A copy whose weights are the posterior means. It loads without bayesnn.
    """
    refuse_mixture(model, "to_deterministic", "convert each of its components")
    return make_plain(copy_of(model))


def make_plain(model: Model) -> Model:
    """`to_deterministic`, in place."""
    OneDrawPerCall.remove_from(model)
    hugging_face.unpatch(model)
    if isinstance(vars(model).get("likelihood"), nn.Module):  # `load` put it there.
        del vars(model)["likelihood"]
    for module in list(model.modules()):
        if isinstance(module, Linearized):
            module.__class__ = module.plain_class  # type: ignore[assignment]
        if isinstance(module, BayesianModule):
            become_plain(module)
    for name, _ in named_posteriors(model):
        raise InputError(
            f"the model uses the posterior {name!r} directly, so it has no plain torch "
            "counterpart; run it under posterior_mean(model) instead"
        )
    return model


def copy_of(model: Model, *, shares_tensors: bool = False) -> Model:
    """A deep copy. A hook that is bound to an object outside the model is shared, not copied."""
    module_ids = {id(module) for module in model.modules()}
    kept = [*model.parameters(), *model.buffers()] if shares_tensors else []
    shared: dict[int, object] = {id(tensor): tensor for tensor in kept}
    for module in model.modules():
        # Deepcopy refuses a tensor that is not a leaf, such as a cached activation.
        for cached in tensors_in(vars(module)):
            if not cached.is_leaf:
                shared[id(cached)] = cached.detach().clone()
        for hook in _torch.hooks_of(module):
            owner = getattr(hook, "__self__", hook)
            bound = [owner, *getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
            if not any(
                id(item) in module_ids or isinstance(item, OneDrawPerCall) for item in bound
            ):
                shared[id(hook)] = hook
    return copy.deepcopy(model, shared)


def require_convertible(model: nn.Module, tool: str) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, Posterior):
        raise InputError(f"{tool} takes a torch model, got {type(model).__name__}")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):  # type: ignore[attr-defined]
            raise InputError(f"{name} has no shape yet; run the model once, then convert it")


def _adapt_to_embedding(
    posterior: Posterior, embedding: nn.Embedding | nn.EmbeddingBag, name: str
) -> None:
    if embedding.sparse:
        raise InputError(
            f"{name} has sparse=True, but the KL gives every row a gradient; "
            "set sparse=False, or exclude it"
        )
    if embedding.padding_idx is not None:
        posterior.fixed_row = embedding.padding_idx
