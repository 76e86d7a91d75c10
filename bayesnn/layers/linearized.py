"""A network that is linear in its correlated weights: f(x; mean) + J(x) (w - mean).

Draws from a Gauss–Newton covariance would wreck the outputs of the network itself, as they are wide
in every direction that leaves the fit unchanged to first order (Immer et al. 2021).
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from bayesnn import _torch
from bayesnn.posteriors import named_posteriors
from bayesnn.posteriors.correlated import CorrelatedPosterior
from bayesnn.sampling.calls import logits_of
from bayesnn.sampling.holds import Hold, holding

# Torch has one level of forward derivatives, and one choice of attention, for all threads.
_FORWARD_MODE = threading.RLock()


class Linearized(nn.Module):
    """A mixin over any model's class. Its `forward` returns the logits alone."""

    plain_class: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return new_linearized, (self.plain_class,), self.__getstate__()


@functools.cache
def linearized_class(plain_class: Any) -> Any:
    @functools.wraps(plain_class.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        found = [q for _, q in named_posteriors(self) if isinstance(q, CorrelatedPosterior)]
        random = [q for q in found if q.hold is None or q.hold.kind != "mean"]

        def output_at(*weights: Tensor) -> Tensor:
            with holding([(q, Hold("weights", w)) for q, w in zip(random, weights, strict=True)]):
                return logits_of(plain_class.forward(self, *args, **kwargs))

        if not random:
            return output_at()
        means = [posterior.mean for posterior in random]
        return first_order(output_at, means, [q.rsample() - q.mean for q in random])

    members = {"plain_class": plain_class, "forward": forward, "__module__": __name__}
    return type(f"Linearized{plain_class.__name__}", (Linearized, plain_class), members)


def new_linearized(plain_class: Any) -> nn.Module:
    """An empty model. Pickled ones call this by name."""
    return object.__new__(linearized_class(plain_class))


def first_order(
    function: Callable[..., Tensor], points: Sequence[Tensor], steps: Sequence[Tensor]
) -> Tensor:
    """The function at `points`, plus its derivative along `steps`."""
    with _FORWARD_MODE, _differentiable_forwards():
        if _torch.in_function_transform():
            value, change, *_ = torch.func.jvp(function, tuple(points), tuple(steps))
            return value + change
        # `jvp` would refuse BatchNorm's update of its statistics in training.
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, (p.clone() for p in points), steps)
            value, change = forward_ad.unpack_dual(function(*duals))
        return value if change is None else value + change


@contextmanager
def _differentiable_forwards() -> Iterator[None]:
    """Inference mode drops derivatives without a word, and fused attention has none."""
    has_grad, was_fast = torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(has_grad),
            sdpa_kernel(SDPBackend.MATH),
            warnings.catch_warnings(),
        ):
            # Torch scripts some of its own forward derivatives.
            warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
