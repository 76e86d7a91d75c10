"""A draw that is kept until the fused update, in a loop that `training/ahead.py` controls.

Backward stores only the weight's gradient. The update derives the log std's from it, and overwrites
the weights with the next step's draw. Wherever that would differ from the plain formula, the draw
gives both gradients to `.grad` as usual.
"""

from typing import Any

import torch
from torch import Tensor

from bayesnn import _torch
from bayesnn.kernels import native
from bayesnn.kernels.dispatch import are_float_arrays, takes_fast_backward
from bayesnn.kernels.noise import KeyedNoise, offset_with_derivative


class KeptDraw:
    """Weights that were drawn from the parameters as they are now, and the weights' gradient.

    An `offset` from the mean is given where the draw has made one anyway.
    """

    def __init__(
        self, mean: Tensor, log_std: Tensor, key: int, weight: Tensor, offset: Tensor | None = None
    ) -> None:
        self.mean, self.log_std, self.key, self.weight = mean, log_std, key, weight
        self.grad: Tensor | None = None
        self._offset = offset
        self._watch = _torch.WriteWatch(mean, log_std)

    def is_current(self) -> bool:
        """Whether the weights minus the mean are still the draw's offset."""
        return self._watch.is_unwritten()

    def suits_update(self) -> bool:
        """Whether the update can derive both gradients. One in `mean.grad` came by another way."""
        return self.grad is not None and self.mean.grad is None and self.is_current()

    def offset(self) -> Tensor:
        if self._offset is None:
            self._offset, _ = native.draw(None, self.log_std.detach(), key=self.key)
        return self._offset

    @torch.no_grad()
    def store_gradients(self) -> None:
        """Add to both parameters' `.grad` what backward has left out."""
        if (grad := self.grad) is not None:
            for parameter, part in (self.mean, grad.clone()), (self.log_std, grad * self.offset()):
                parameter.grad = part if parameter.grad is None else part.add_(parameter.grad)
        self.grad = None


class KeptNoise(KeyedNoise):
    """Noise for one posterior in one step, whose draw is made once, or was made by the update."""

    drawn: KeptDraw | None = None
    # Set for the step's own backward pass. Any other must fill `.grad`.
    keeps_gradient = False

    def __init__(self, key: Tensor, mean: Tensor, log_std: Tensor) -> None:
        super().__init__(log_std.shape, key)
        self.mean, self.log_std = mean, log_std

    def draw(self, mean: Tensor | None, log_std: Tensor) -> Tensor:
        is_same = mean is self.mean and log_std is self.log_std
        if not is_same or _torch.has_dispatch_mode() or torch.is_inference_mode_enabled():
            return super().draw(mean, log_std)
        if self.drawn is None or not self.drawn.is_current():
            self.release()
            if not are_float_arrays(mean, log_std):
                return super().draw(mean, log_std)
            offset, weight = native.draw(mean, log_std, key=int(self.key))
            self.drawn = KeptDraw(self.mean, log_std, int(self.key), weight, offset)
        return _UseKept.apply(mean, log_std, self)

    def release(self) -> None:
        """Give up the draw, and put its gradients where an optimiser looks for them."""
        if self.drawn is not None:
            self.drawn.store_gradients()
        self.drawn = None


class _UseKept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, log_std: Tensor, noise: KeptNoise) -> Tensor:
        assert noise.drawn is not None
        ctx.noise, ctx.drawn = noise, noise.drawn
        # The model may write into its weights, or keep them past the update.
        return _torch.copy_on_write(noise.drawn.weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        noise, drawn = ctx.noise, ctx.drawn
        if (
            noise.keeps_gradient
            and noise.drawn is drawn
            and _torch.backward_fills_every_grad()
            and takes_fast_backward(grad)
            and not grad.is_sparse
            and are_float_arrays(grad := grad.contiguous())
            and _is_trained_plainly(drawn.mean)
            and _is_trained_plainly(drawn.log_std)
        ):
            drawn.grad = grad if drawn.grad is None else drawn.grad + grad
            return None, None, None
        return grad, grad * offset_with_derivative(drawn.offset(), drawn.log_std), None


def is_kept(weight: Tensor) -> bool:
    """Whether these weights are a kept draw."""
    return isinstance(getattr(weight.grad_fn, "drawn", None), KeptDraw)


def _is_trained_plainly(parameter: Tensor) -> bool:
    return parameter.requires_grad and not _torch.has_gradient_hooks(parameter)
