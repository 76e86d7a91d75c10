"""What reading `layer.weight` gives: a draw that passes writes on to the posterior's mean."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.huggingface import detect
from bayesnn.kernels.dispatch import takes_fast_path
from bayesnn.posteriors import Posterior
from bayesnn.sampling.calls import is_dense

_IN_PLACE = "setitem iadd isub imul itruediv idiv ifloordiv imod ipow"
_WRITING_OPERATORS = {f"__{name}__" for name in _IN_PLACE.split()}
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class Draw(Tensor):
    """A draw, or a view of one. Anything computed from it is a plain tensor.

    Code that initialises a model writes to `.weight` or to `.weight.data`. Such a write goes to
    the same part of the mean, where it would otherwise be lost with the draw.
    """

    drawn: Tensor
    # The same view of the mean. It is None where a write cannot reach the mean, and is refused.
    target: Tensor | None
    # Set on the whole draw, and not on its views.
    posterior: Posterior | None

    @classmethod
    def of(cls, drawn: Tensor, target: Tensor | None, posterior: Posterior | None = None) -> "Draw":
        draw = drawn.as_subclass(cls)
        draw.drawn, draw.target, draw.posterior = drawn, target, posterior
        return draw

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first: Any = args[0] if args else next(iter(kwargs.values()), None)
        if name == "requires_grad_" or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            if first.posterior is not None:
                first.posterior.requires_grad_(*args[1:], **kwargs)
            else:
                for tensor in first.drawn, first:
                    with _torch.without_subclass_dispatch():
                        func(tensor, *args[1:], **kwargs)
            return first
        is_write = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            is_write = True
            if args[1].shape != first.shape:
                raise InputError(
                    f"a Bayesian weight of shape {tuple(first.shape)} cannot take values of shape "
                    f"{tuple(args[1].shape)}; build a layer of that size, or resize before "
                    "bayesianize"
                )
        destination = first if is_write else kwargs.get("out")
        if written := [leaf for leaf in _torch.tree_leaves(destination) if isinstance(leaf, cls)]:
            _write(func, args, kwargs, written)
            return destination
        result = _call(func, args, kwargs, lambda draw: draw.drawn)
        if not isinstance(first, cls):
            return result
        if name in ("numpy", "__array__"):
            result.flags.writeable = False
        return _keep_views(result, first, lambda: _call(func, args, kwargs, _target_or_drawn))

    def set_(self, *args: Any, **kwargs: Any) -> Any:  # Torch does not dispatch this one.
        raise InputError("this weight is a draw, and set_ would be lost with it; use copy_")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _torch.PARAMETER_FLAG:  # `nn.Parameter(draw)` is cut off from the posterior.
            vars(self).clear()
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)


def writable_draw(posterior: Posterior) -> Tensor:
    """`posterior.rsample()`, as a `Draw` wherever a write to it would be lost."""
    # peft merges an adapter into the weight that it reads, so it must read the mean.
    if not torch.compiler.is_compiling() and detect.is_peft_merging():
        return posterior.mean
    drawn, hold = posterior.rsample(), posterior.hold
    if not takes_fast_path(drawn) or (hold is not None and hold.kind != "noise"):
        return drawn
    return Draw.of(drawn, posterior.mean if hold is None else None, posterior)


def _write(func: Callable[..., Any], args: _Args, kwargs: _Kwargs, written: list[Draw]) -> None:
    if any(draw.target is None for draw in written):
        raise InputError(
            "this weight is a draw, and a write to it during a call of the model or under "
            "fixed_sample would be lost; compute a new tensor from it, such as weight * mask, or "
            "write to weight_posterior.mean"
        )
    _call(func, args, kwargs, _target_or_drawn)
    for draw in written:  # A caller may go on to read what it wrote.
        if draw.target is not None and draw.drawn.shape == draw.target.shape:
            draw.drawn.data.copy_(draw.target.data)


def _call(
    func: Callable[..., Any], args: _Args, kwargs: _Kwargs, unwrap: Callable[[Draw], Tensor]
) -> Any:
    args, kwargs = _torch.tree_map_only(Draw, unwrap, (args, kwargs))
    return func(*args, **kwargs)


def _target_or_drawn(draw: Draw) -> Tensor:
    return draw.drawn if draw.target is None else draw.target


def _keep_views(result: Any, source: Draw, on_mean: Callable[[], Any]) -> Any:
    """Make each view of `source` in `result` a `Draw`, paired with that view of the mean."""
    is_many = type(result) in (tuple, list)
    parts = result if is_many else [result]
    if not parts or not _shares_memory(parts[0], source.drawn):
        return result
    targets = on_mean() if is_many else [on_mean()]
    views = [
        Draw.of(part, target if _shares_memory(target, source.target) else None)
        if _shares_memory(part, source.drawn)
        else part
        for part, target in zip(parts, targets, strict=True)
    ]
    return type(result)(views) if is_many else views[0]


def _shares_memory(tensor: object, other: Tensor | None) -> bool:
    if not isinstance(tensor, Tensor) or other is None or not takes_fast_path(tensor):
        return False
    return is_dense(tensor) and tensor.untyped_storage() is other.untyped_storage()
