"""A network that is linear in its correlated weights: f(x; mean) + J(x) (w - mean).

Draws from a Gauss–Newton covariance would wreck the outputs of the network itself, as they are wide
in every direction that leaves the fit unchanged to first order (Immer et al. 2021).
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from types import MethodType
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.layers.derivatives import (
    differentiable,
    first_order,
    outside_inference_mode,
    plus_derivative,
)
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.correlated import CorrelatedPosterior
from bayesnn.posteriors.slot import Hold
from bayesnn.sampling.calls import cloned, logits_of, tensors_in
from bayesnn.sampling.modes import holding

_Output = TypeVar("_Output")

# The model whose weights now carry derivatives.
_linearizing: ContextVar[nn.Module | None] = ContextVar("linearizing", default=None)
# The model that is running one of its other methods, outside its `forward`.
_in_method: ContextVar[nn.Module | None] = ContextVar("in_method", default=None)


class Linearized(nn.Module):
    """A mixin over any model's class. Its `forward` gives other code the logits alone."""

    plain_class: type[nn.Module]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return new_linearized, (self.plain_class,), self.__getstate__()

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if name != "generate":  # peft may pass this on to the model inside.
            return value
        return MethodType(_tracked_method(lambda _, *a, **k: value(*a, **k)), self)


def require_linearizing(posterior: CorrelatedPosterior) -> None:
    is_outside = _linearizing.get() is None or _in_method.get() is not None
    if _is_random(posterior) and (is_outside or torch.is_inference_mode_enabled()):
        raise InputError(
            "a layer of a linearised model was called outside its linearisation, where a draw "
            "would wreck the output; call the model itself, as self(x) in a method, or run this "
            "under posterior_mean(model)"
        )


def linearized_owner(module: nn.Module) -> nn.Module | None:
    """The linearised model whose method is running, or is about to run if it is `module`."""
    is_outermost = isinstance(module, Linearized) and _linearizing.get() is None
    return module if is_outermost else _in_method.get()


def linearize_steps(
    model: nn.Module, call: Callable[[], _Output], heads: Sequence[nn.Module] = ()
) -> _Output:
    """Run `call` in one linearisation, so that a cache keeps its derivatives between steps.

    Each call of one of `heads` gives final logits. Without heads, `call` must go through the
    model's `forward`.
    """

    def finish_step(module: nn.Module, args: object, output: Any) -> Any:
        return _with_final_logits(output) if _linearizing.get() is model else output

    with ExitStack() as hooks, _set_to(_in_method, None if heads else model):
        for head in heads:
            hooks.enter_context(head.register_forward_hook(finish_step))
        return _linearized(model, call)


@functools.cache
def linearized_class(plain_class: type) -> type[Linearized]:
    members = {"plain_class": plain_class, "__module__": __name__}
    for name in set(dir(plain_class)) - set(dir(nn.Module)):
        method = inspect.getattr_static(plain_class, name)
        if inspect.isfunction(method) and not name.startswith("__"):
            members[name] = functools.wraps(method)(_tracked_method(method))
    members["forward"] = _linearized_forward(cast(type[nn.Module], plain_class).forward)
    return type(f"Linearized{plain_class.__name__}", (Linearized, plain_class), members)


def new_linearized(plain_class: type) -> nn.Module:
    """An empty model. Pickled ones call this by name."""
    return object.__new__(linearized_class(plain_class))


def _linearized_forward(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_in_method = _in_method.get() is self
        with _set_to(_in_method, None):
            if _linearizing.get() is self:
                return _linearized(self, lambda: _with_final_logits(plain(self, *args, **kwargs)))

            # `first_order` may start again, after the model has written into its inputs.
            attempts = iter([(args, kwargs), (cloned(args), kwargs and cloned(kwargs))])

            def call() -> Any:
                positional, keywords = next(attempts)
                output = plain(self, *positional, **keywords)
                # The model's own methods expect all of its output.
                return output if is_in_method else logits_of(output)

            return _linearized(self, call)

    return forward


def _tracked_method(plain: Callable[..., Any]) -> Callable[..., Any]:
    """The method, noting that it runs, so that a layer called outside `forward` is refused."""

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _set_to(_in_method, self) if _linearizing.get() is None else nullcontext():
            return plain(self, *args, **kwargs)

    return method


def _linearized(model: nn.Module, call: Callable[[], _Output]) -> _Output:
    """The call's output, with each floating-point tensor to first order in one draw."""
    if _linearizing.get() is model:
        with outside_inference_mode():
            return call()
    correlated = [q for _, q in named_posteriors(model) if isinstance(q, CorrelatedPosterior)]
    random, output = list(filter(_is_random, correlated)), None

    def floats_at(*weights: Tensor) -> list[Tensor]:
        nonlocal output
        holds = [(q, Hold("weights", w)) for q, w in zip(random, weights, strict=True)]
        with holding(holds), _set_to(_linearizing, model):
            output = call()
        return [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]

    # This applies at the means too, as a fused transformer puts out other values for padding.
    with differentiable(model):
        if not random:
            return call()
        steps = [q.rsample() - q.mean for q in random]
        floats = iter(first_order(floats_at, [q.mean for q in random], steps))
    return _torch.tree_map_only(
        Tensor, lambda tensor: next(floats) if tensor.is_floating_point() else tensor, output
    )


def _with_final_logits(output: Any) -> Any:
    """The output with its logits as the linearised model's. The rest keeps its derivatives."""
    logits = plus_derivative(logits_of(output))
    if isinstance(output, Tensor):
        return logits
    if isinstance(output, tuple):
        return output._replace(logits=logits)  # type: ignore[attr-defined]
    (output if isinstance(output, dict) else vars(output))["logits"] = logits
    return output


def _is_random(posterior: CorrelatedPosterior) -> bool:
    return posterior.hold is None or posterior.hold.kind != "mean"


@contextmanager
def _set_to(variable: ContextVar[nn.Module | None], model: nn.Module | None) -> Iterator[None]:
    token = variable.set(model)
    try:
        yield
    finally:
        variable.reset(token)
