"""One draw for each call of a converted model, and for each training step."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from bayesnn import _torch
from bayesnn.kernels.dispatch import is_transformed
from bayesnn.posteriors import Posterior, named_posteriors
from bayesnn.sampling.calls import tensors_in
from bayesnn.sampling.holds import Holds, holding, is_free, set_holds
from bayesnn.sampling.pass_noise import StaticNoise, holds_for_pass


def per_step_posteriors(model: nn.Module) -> list[Posterior]:
    """The posteriors that need one draw per step: all but those that draw per example.

    A posterior that the model refers to twice needs one draw, whatever its layers' estimator.
    """
    needs_one_draw: dict[Posterior, bool] = {}
    for _, module in model.named_modules(remove_duplicate=False):
        for child in _torch.child_table(module).values():
            if isinstance(child, Posterior):
                estimator = getattr(module, "estimator", None)
                per_example = estimator in ("local", "flipout") and child.is_diagonal_gaussian
                needs_one_draw[child] = child in needs_one_draw or not per_example
    return [posterior for posterior, needed in needs_one_draw.items() if needed]


class OneDrawPerStep:
    """`with draw():` holds one fresh draw over a training step's forward and backward pass.

    Args:
        model: the model that is trained. A draw that an enclosing mode holds is left alone.
        static: whether to keep the noise at fixed addresses, where a CUDA graph reads it.
    """

    def __init__(self, model: nn.Module, *, static: bool = False) -> None:
        self._posteriors = per_step_posteriors(model)
        self._holds = StaticNoise().holds if static else holds_for_pass

    def __call__(self) -> AbstractContextManager[None]:
        return holding(self._holds(list(filter(is_free, self._posteriors))))


class OneDrawPerCall:
    """Hooks that hold the noise during each call, so tied weights and looped cells use one draw.

    Backward gets the same noise back, because activation checkpointing repeats parts of the call.
    """

    def install(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self.begin)
        model.register_forward_hook(self.end, always_call=True)

    @classmethod
    def owns(cls, hook: Any) -> bool:
        return isinstance(getattr(hook, "__self__", None), cls)

    @classmethod
    def remove_from(cls, model: nn.Module) -> None:
        for module in model.modules():
            _torch.remove_forward_hooks(module, cls.owns)

    def begin(self, model: nn.Module, args: Any) -> None:
        # A hold of our own is left over from a call that Ctrl-C cut short.
        unheld = [q for q in per_step_posteriors(model) if q.hold is None or self._holds(q)]
        set_holds(holds_for_pass(unheld, call=self))

    def end(self, model: nn.Module, args: Any, output: Any) -> None:
        holds = [(posterior, posterior.hold) for _, posterior in named_posteriors(model)]
        set_holds([(posterior, None) for posterior, _ in holds if self._holds(posterior)])
        if torch.compiler.is_compiling() or is_transformed():
            return
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._hold_for_backward, holds))

    def _hold_for_backward(self, holds: Holds, grads: Any) -> None:
        # Autograd finishes a later call before it starts on an earlier one, so calls do not mix.
        free = [(q, hold and hold._replace(call=self)) for q, hold in holds if is_free(q)]
        set_holds(free)
        release = functools.partial(set_holds, [(posterior, None) for posterior, _ in free])
        _torch.after_backward(release)

    def _holds(self, posterior: Posterior) -> bool:
        hold = posterior.hold
        return hold is not None and hold.call is self
