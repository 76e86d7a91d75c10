"""Swapping a module's class in place, between the plain one and its Bayesian counterpart."""

import functools
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from bayesnn import _torch, layers
from bayesnn.errors import InputError, overrides
from bayesnn.layers.base import BayesianModule
from bayesnn.layers.correlated import CorrelatedLayer

LAYER_CLASSES = {
    layer.__bases__[-1]: layer for layer in (getattr(layers, name) for name in layers.__all__)
}


class _Converted(BayesianModule):
    plain_class: type[nn.Module]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return new_converted, (self.plain_class,), self.__getstate__()


class _ConvertedRNN(_Converted):
    """An RNN caches its weights in `_flat_weights`. Here they are drawn when they are read."""

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [self.sample_parameter(name) for name in self.__dict__["_flat_weights_names"]]

    def _skip_cache(self) -> None:
        pass

    _init_flat_weights = _update_flat_weights = flatten_parameters = _skip_cache

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_flat_weights", "_flat_weight_refs"):
            super().__setattr__(name, value)


@functools.cache
def converted_class(plain_class: type) -> type[nn.Module]:
    """A subclass that keeps `plain_class`'s own `forward`, whose weights are then draws."""
    mixin = _ConvertedRNN if issubclass(plain_class, nn.RNNBase) else _Converted
    return type(
        f"Bayesian{plain_class.__name__}", (mixin, plain_class), {"plain_class": plain_class}
    )


def new_converted(plain_class: type) -> nn.Module:
    """An empty converted module. Pickled models call this by name."""
    return object.__new__(converted_class(plain_class))


def become_bayesian(module: nn.Module, names: list[str], estimator: str) -> None:
    """Change `module`'s class in place, so that its hooks and attributes stay.

    `names` are the parameters that will get posteriors.
    """
    if isinstance(module, BayesianModule):
        return
    if isinstance(module, nn.RNNBase):
        _torch.drop_weight_cache(module)
    # Exact types only: a subclass may compute something else from the same weights.
    if type(module) in LAYER_CLASSES and "weight" in names:
        module.__class__ = LAYER_CLASSES[type(module)]
        module.estimator = estimator  # type: ignore[assignment]
    else:
        plain_class: type = type(module)
        module.__class__ = converted_class(plain_class)


def become_plain(module: BayesianModule) -> None:
    """Put each mean back as a parameter, and the plain class back, in place."""
    plain_class = _plain_class(module)
    if isinstance(module, CorrelatedLayer):
        _restore_parameters(module)
    _torch.set_parameter_table(module, dict(_torch.parameter_table(module)))
    for name, posterior in module.own_posteriors().items():
        del _torch.child_table(module)[f"{name}_posterior"]
        _torch.parameter_table(module)[name] = posterior.mean
    if not isinstance(module, _Converted):
        del module.estimator
    module.__class__ = plain_class  # type: ignore[assignment]
    if isinstance(module, nn.RNNBase):
        _torch.rebuild_weight_cache(module)


def _restore_parameters(layer: CorrelatedLayer) -> None:
    mean = layer.posterior.mean
    for name, part in zip(("weight", "bias"), layer.parts_of(mean.detach()), strict=True):
        if part is not None:
            part = nn.Parameter(
                part.clone(memory_format=torch.contiguous_format), mean.requires_grad
            )
        _torch.parameter_table(layer)[name] = part
    del layer.posterior, layer.layout, layer.start


def _plain_class(module: nn.Module) -> type[nn.Module]:
    if isinstance(module, _Converted):
        return module.plain_class
    for plain_class, layer_class in LAYER_CLASSES.items():
        computing = "forward", "_conv_forward", "_affine"
        if isinstance(module, layer_class) and not overrides(type(module), layer_class, *computing):
            return plain_class
    raise InputError(
        f"{type(module).__name__} has no plain torch counterpart; run the model under "
        "posterior_mean(model) instead"
    )
