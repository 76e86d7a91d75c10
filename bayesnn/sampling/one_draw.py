"""One draw for each training step, and for each call of a converted model.

Tied weights and looped cells then use one set of weights, as the ELBO assumes.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from bayesnn import _torch, kernels
from bayesnn.kernels.dispatch import is_transformed, takes_fast_path
from bayesnn.posteriors import GaussianPosterior, Posterior
from bayesnn.posteriors.slot import Hold
from bayesnn.sampling.calls import tensors_in
from bayesnn.sampling.modes import Holds, holding, is_free, set_holds


class OneDrawPerStep:
    """`with draw():` holds one fresh draw over a training step's forward and backward pass.

    Args:
        model: the model that is trained. A draw that an enclosing mode holds is left alone.
        static: whether to keep the noise at fixed addresses, where a CUDA graph reads it.
    """

    def __init__(self, model: nn.Module, *, static: bool = False) -> None:
        self._posteriors, self._is_static = per_pass_posteriors(model), static
        self._static_noise: dict[Posterior, Tensor] = {}

    def __call__(self) -> AbstractContextManager[None]:
        free = list(filter(is_free, self._posteriors))
        return holding(self._static_holds(free) if self._is_static else fresh_holds(free))

    def _static_holds(self, posteriors: Sequence[Posterior]) -> Holds:
        fresh = {posterior: posterior.noise() for posterior in posteriors}
        static = {q: self._static_noise.setdefault(q, noise) for q, noise in fresh.items()}
        _torch.copy_each(list(static.values()), list(fresh.values()))
        return [(posterior, Hold("noise", noise)) for posterior, noise in static.items()]


class OneDrawPerCall:
    """Hooks that hold one fresh draw during each call of a model.

    Backward gets the same draw back, because activation checkpointing repeats parts of the call.
    """

    def install(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self.begin)
        model.register_forward_hook(self.end, always_call=True)

    @classmethod
    def owns(cls, hook: object) -> bool:
        return isinstance(getattr(hook, "__self__", None), cls)

    @classmethod
    def remove_from(cls, model: nn.Module) -> None:
        for module in model.modules():
            _torch.remove_forward_hooks(module, cls.owns)

    def begin(self, model: nn.Module, args: object) -> None:
        if any(map(self._needs_draw, _posteriors_of(model))):  # None does in a `Trainer` step.
            unheld = list(filter(self._needs_draw, per_pass_posteriors(model)))
            set_holds(fresh_holds(unheld, owner=self))

    def end(self, model: nn.Module, args: object, output: object) -> None:
        holds = [(posterior, posterior.hold) for posterior in _posteriors_of(model)]
        set_holds([(posterior, None) for posterior, _ in holds if self._holds(posterior)])
        if torch.compiler.is_compiling() or is_transformed():
            return
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._hold_for_backward, holds))

    def _hold_for_backward(self, holds: Holds, grads: object) -> None:
        # Autograd finishes a later call before it starts on an earlier one, so calls do not mix.
        free = [(q, hold and hold._replace(owner=self)) for q, hold in holds if is_free(q)]
        set_holds(free)
        release = functools.partial(set_holds, [(posterior, None) for posterior, _ in free])
        _torch.after_backward(release)

    def _holds(self, posterior: Posterior) -> bool:
        hold = posterior.hold
        return hold is not None and hold.owner is self

    def _needs_draw(self, posterior: Posterior) -> bool:
        hold = posterior.hold
        # If this object still holds a draw, Ctrl-C has cut the last call short.
        return hold is None or hold.owner is self


def _posteriors_of(model: nn.Module) -> list[Posterior]:
    modules = model.modules() if torch.compiler.is_compiling() else _torch.modules_of(model)
    return [module for module in modules if isinstance(module, Posterior)]


def per_pass_posteriors(model: nn.Module) -> list[Posterior]:
    """The posteriors that need one draw per pass: all but those that draw per example.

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


def fresh_holds(posteriors: Sequence[Posterior], owner: object = None) -> Holds:
    """A fresh draw for each posterior, which must be released before the parameters change."""
    if not takes_fast_path():
        return [(q, Hold("noise", q.noise(), owner)) for q in posteriors]
    plain: dict[Posterior, tuple[Tensor, Tensor]] = {
        q: (q.mean, q.log_std)
        for q in posteriors
        if type(q) is GaussianPosterior and q.fixed_row is None
    }
    drawn = kernels.draw_together(plain)

    def noise_of(q: Posterior) -> kernels.Noise:
        if q not in plain:
            return q.noise()
        return drawn.get(q) or kernels.lazy_normal(plain[q][1])

    return [(q, Hold("noise", noise_of(q), owner)) for q in posteriors]
