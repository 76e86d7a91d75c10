"""The methods of transformers and peft models that would go wrong on a draw.

Each is replaced on the object and not on its class, whose name those libraries read.
"""

import functools
import importlib
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bayesnn import _torch
from bayesnn.errors import InputError, PosteriorWarning
from bayesnn.layers.base import BayesianModule
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.base import TRAIN_HOOKS
from bayesnn.sampling.calls import tensors_in
from bayesnn.sampling.holds import held_noise, holding, is_free
from bayesnn.sampling.modes import posterior_mean


class _Replacement:
    """Calls `wrapper(module, the class's own method, ...)`. It is copied and pickled with it."""

    def __init__(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        self.module, self.name, self.wrapper = module, name, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.module, self.__wrapped__, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return getattr(type(self.module), self.name).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)


def adapt(model: nn.Module) -> None:
    """Replace those methods on each module that holds a posterior."""
    modules = [module for module in model.modules() if _is_from_hub(module)]
    modules = [module for module in modules if any(named_posteriors(module))]
    for module in modules:
        _replace_methods(module)
    if any(hasattr(module, "save_pretrained") for module in modules):
        _torch.remove_forward_hooks(model, lambda hook: hook is _watch_for_kl)
        model.register_forward_hook(_watch_for_kl)


def restore(model: nn.Module) -> None:
    """Undo `adapt`."""
    for module in model.modules():
        for name in [name for name, own in vars(module).items() if isinstance(own, _Replacement)]:
            del vars(module)[name]
        _torch.remove_forward_hooks(module, lambda hook: hook is _watch_for_kl)


def replace_method(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
    vars(module)[name] = _Replacement(module, name, wrapper)


def _is_from_hub(module: nn.Module) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return not packages.isdisjoint({"transformers", "peft"})


def _replace_methods(module: nn.Module) -> None:
    for name, wrapper in _WRAPPERS.items():
        if inspect.isfunction(getattr(type(module), name, None)) and name not in vars(module):
            replace_method(module, name, wrapper)


def _at_means(module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with posterior_mean(module):
        return method(*args, **kwargs)


def _unloading(module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    base = method(*args, **kwargs)
    restore(base)
    adapt(base)
    return base


def _one_draw(module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with holding([(q, held_noise(q)) for _, q in named_posteriors(module) if is_free(q)]):
        return method(*args, **kwargs)


def _saving(module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    # Imported late, as it needs safetensors and this module.
    importlib.import_module("bayesnn.huggingface.pretrained").save_pretrained(
        module, *args, **kwargs
    )


def _resizing(module: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _has_bayesian_embeddings(module):
        raise InputError(
            "Bayesian embeddings cannot be resized; resize before bayesianize, or convert with "
            "exclude=nn.Embedding and exclude the output layer too"
        )
    return method(*args, **kwargs)


def _tying(module: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Weights that were tied share a posterior, which needs no tying again."""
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


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "save_pretrained": _saving,
    "generate": _one_draw,
    "resize_token_embeddings": _resizing,
    "tie_weights": _tying,
    "merge": _at_means,
    "unmerge": _at_means,
    "add_weighted_adapter": _at_means,
    "merge_and_unload": _unloading,
    "unload": _unloading,
}


def _watch_for_kl(model: nn.Module, args: Any, output: Any) -> None:
    """Such a model has a loss of its own, which knows of no KL."""
    if not model.training or torch.compiler.is_compiling():
        return
    for tensor in tensors_in(output)[:2]:  # The loss, if there is one, and the logits.
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(functools.partial(_warn_if_no_kl, model))


def _warn_if_no_kl(model: nn.Module, grads: Any) -> None:
    slots = [q.slot for _, q in named_posteriors(model) if q.mean.requires_grad]
    if slots and not any(slot.has_met_a_kl for slot in slots):
        slots[0].has_met_a_kl = True  # Once is enough.
        warnings.warn(
            "this Bayesian model is training without its KL, so its posterior will collapse; use "
            "ELBOLoss or ELBOAdam",
            PosteriorWarning,
            stacklevel=1,
        )


def _watch_for_trainer() -> None:
    """A `transformers.Trainer` tells a model nothing of itself, but calls `train` at each step."""
    if trainers := sys.modules.get("transformers.trainer"):
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            is_method = frame.f_code.co_varnames[:1] == ("self",)
            if is_method and isinstance(caller := frame.f_locals.get("self"), trainers.Trainer):
                importlib.import_module("bayesnn.huggingface.trainer").require_kl(caller)
                return


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """peft may wrap a layer that is Bayesian already, long after `adapt`."""
    if name == "base_layer" and isinstance(child, BayesianModule) and _is_from_hub(parent):
        _replace_methods(parent)


nn.modules.module.register_module_module_registration_hook(_on_new_child)
TRAIN_HOOKS.append(_watch_for_trainer)
