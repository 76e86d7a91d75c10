"""The methods of transformers and peft models that would go wrong on a draw.

Each is replaced on the instance. Those libraries read the class's name, and other models share the
class. Pickled models refer to the private names here, so those must stay.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bayesnn import _torch
from bayesnn.convert.model import copy_of, make_plain
from bayesnn.errors import InputError, PosteriorWarning
from bayesnn.huggingface import pretrained
from bayesnn.huggingface.detect import is_from_hugging_face
from bayesnn.layers.linearized import Linearized, linearize_steps, linearized_owner
from bayesnn.posteriors import Posterior, named_posteriors
from bayesnn.sampling.calls import tensors_in
from bayesnn.sampling.modes import held_noise, holding, is_free, posterior_mean

Method = Callable[..., Any]


def apply(model: nn.Module) -> None:
    """Replace those methods on each transformers or peft module that holds a posterior."""
    modules = [module for module in model.modules() if is_from_hugging_face(type(module))]
    modules = [module for module in modules if any(named_posteriors(module))]
    for module in modules:
        for name in _WRAPPERS:
            _replace(module, name)
    if isinstance(model, Linearized) and _language_models_in(model):
        _replace(model, "generate")  # A user's own, whose cache must keep its derivatives.
    is_watched = _watch_for_kl in _torch.hooks_of(model)
    if not is_watched and any(hasattr(module, "save_pretrained") for module in modules):
        model.register_forward_hook(_watch_for_kl)


def remove(model: nn.Module) -> None:
    """Undo `apply`."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, _Replacement):
                del vars(module)[name]
        _torch.remove_forward_hooks(module, lambda hook: hook is _watch_for_kl)


def _replace(module: nn.Module, name: str) -> None:
    if inspect.isfunction(getattr(type(module), name, None)) and name not in vars(module):
        vars(module)[name] = _Replacement(module, name, _WRAPPERS[name])


def trainable_posteriors(model: nn.Module) -> list[Posterior]:
    return [q for _, q in named_posteriors(model) if any(p.requires_grad for p in q.parameters())]


def _is_kl_missing(model: nn.Module) -> bool:
    """Whether the model has posteriors to train, and no loss or optimiser has used their KL."""
    if any(posterior.slot.has_met_a_kl for _, posterior in named_posteriors(model)):
        return False
    return bool(trainable_posteriors(model))


def _watch_for_kl(model: nn.Module, args: object, output: object) -> None:
    """The loss that transformers computes has no KL. Warn if it is still missing in backward."""

    def warn(grads: object) -> None:
        if _is_kl_missing(model):
            warnings.warn(
                "this Bayesian model is training without its KL, so its posterior will collapse; "
                "use ELBOLoss or ELBOAdam",
                PosteriorWarning,
                stacklevel=1,
            )

    if model.training and not torch.compiler.is_compiling() and _is_kl_missing(model):
        for tensor in tensors_in(output)[:2]:  # The loss, if there is one, and the logits.
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(warn)


class _Replacement:
    """Calls `wrapper(module, the class's own method, ...)`. It is copied with `module`."""

    def __init__(self, module: nn.Module, name: str, wrapper: Method) -> None:
        self.module, self.name, self.wrapper = module, name, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.module, self.__wrapped__, *args, **kwargs)

    @property
    def __wrapped__(self) -> Method:
        return getattr(type(self.module), self.name).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)


def _at_means(module: nn.Module, method: Method, *args: Any, **kwargs: Any) -> Any:
    with posterior_mean(module):
        return method(*args, **kwargs)


def _unloading(module: nn.Module, method: Method, *args: Any, **kwargs: Any) -> Any:
    base = method(*args, **kwargs)
    remove(base)
    apply(base)
    return base


def _one_draw(module: nn.Module, method: Method, *args: Any, **kwargs: Any) -> Any:
    """`generate` under one draw. A linearised model picks each token from linearised logits."""
    call = functools.partial(method, *args, **kwargs)
    with holding([(q, held_noise(q)) for _, q in named_posteriors(module) if is_free(q)]):
        if (linearized := linearized_owner(module)) is None:
            return call()
        # transformers reads its logits from these modules. Other code must call the model itself.
        heads = _language_models_in(module) if is_from_hugging_face(method) else []
        return linearize_steps(linearized, call, heads)


def _language_models_in(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if hasattr(type(m), "prepare_inputs_for_generation")]


def _saving(module: nn.Module, method: Method, *args: Any, **kwargs: Any) -> None:
    try:
        make_plain(copy_of(module, shares_tensors=True))
    except InputError:  # A user's own layer has no plain form, so its whole state dict is saved.
        method(*args, **kwargs)
    else:
        pretrained.save_pretrained(module, *args, **kwargs)


def _resizing(module: Any, method: Method, *args: Any, **kwargs: Any) -> Any:
    if _has_bayesian_embeddings(module):
        raise InputError(
            "Bayesian embeddings cannot be resized; resize before bayesianize, or convert with "
            "exclude=nn.Embedding and exclude the output layer too"
        )
    return method(*args, **kwargs)


def _tying(module: Any, method: Method, *args: Any, **kwargs: Any) -> Any:
    """Embeddings that were tied share one posterior, so there is nothing to tie again."""
    if not _has_bayesian_embeddings(module):
        return method(*args, **kwargs)
    ends = module.get_input_embeddings(), module.get_output_embeddings()
    is_tied = len({getattr(end, "weight_posterior", None) for end in ends}) == 1
    if ends[1] is not None and getattr(module.config, "tie_word_embeddings", False) and not is_tied:
        raise InputError("Bayesian embeddings cannot be tied; tie them before bayesianize")
    return None


def _has_bayesian_embeddings(module: Any) -> bool:
    try:
        ends = module.get_input_embeddings(), module.get_output_embeddings()
    except NotImplementedError:
        return False
    return any(isinstance(end, nn.Module) and any(named_posteriors(end)) for end in ends)


_WRAPPERS: dict[str, Method] = {
    "save_pretrained": _saving,
    "generate": _one_draw,
    "resize_token_embeddings": _resizing,
    "tie_weights": _tying,
    "add_weighted_adapter": _at_means,
    "merge_and_unload": _unloading,
    "unload": _unloading,
}
