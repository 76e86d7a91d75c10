"""Shortcuts for a step on a CPU, which are safe because `Trainer` owns the loop.

Backward stores no gradient for a large `log_std`, and the update makes the next step's draw while
the parameters are in the cache; see `kernels/kept.py`.

A draw that was made ahead is only a cache. It has the noise that the next step would have drawn,
and it is dropped if anything uses torch's generator or writes to the parameters first. So a seed
gives the same run with or without the shortcuts, to rounding, and a checkpoint needs none of this.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from bayesnn import _torch
from bayesnn.elbo import Objective
from bayesnn.environment import world_size
from bayesnn.kernels import native
from bayesnn.kernels.dispatch import MIN_FAST_SIZE, are_float_arrays, are_plain
from bayesnn.kernels.kept import KeptDraw, KeptNoise
from bayesnn.kernels.noise import KeyedNoise
from bayesnn.optimizers import ELBOAdam, NaturalGradient
from bayesnn.optimizers.base import ELBOOptimizer, KeptDraws
from bayesnn.posteriors import GaussianPosterior, Posterior
from bayesnn.posteriors.slot import Hold
from bayesnn.sampling.modes import Holds, holding, is_free
from bayesnn.sampling.one_draw import fresh_holds, per_pass_posteriors
from bayesnn.training.options import TrainerOptions

# A random augmentation would spoil every draw, so drawing ahead stops after this many in a row.
_MAX_MISSES = 2


class _Noise(NamedTuple):
    """The noise of one step."""

    posteriors: list[Posterior]
    holds: Holds
    kept: dict[Posterior, KeptNoise]


class DrawsAhead:
    """Holds one draw over each step of an epoch, as `OneDrawPerStep` does, and takes the update."""

    def __init__(self, objective: Objective, optimizer: ELBOOptimizer) -> None:
        self._optimizer = optimizer
        self._posteriors = per_pass_posteriors(objective.model)
        self._kept = _keepable(self._posteriors, objective)
        self._noise = _Noise([], [], {})
        # The next step's noise, with the generator's states before and after it.
        self._next: tuple[_Noise, Tensor, Tensor] | None = None
        self._misses = 0

    @classmethod
    def if_safe(
        cls, objective: Objective, optimizer: Optimizer, options: TrainerOptions
    ) -> "DrawsAhead | None":
        """None unless one backward pass goes straight to an update in the C kernel."""
        if not (
            native.available
            and (type(optimizer) is ELBOAdam or type(optimizer) is NaturalGradient)
            and options.train_samples == options.accumulate == world_size() == 1
            and options.max_grad_norm is None
            and not options.compile
        ):
            return None
        ahead = cls(objective, optimizer)
        return ahead if ahead._kept else None

    @contextlib.contextmanager
    def one_draw(self) -> Iterator[None]:
        free = list(filter(is_free, self._posteriors))
        self._noise = self._take_next(free) or self._fresh_noise(free)
        with holding(self._noise.holds):
            yield

    def backward(self, loss: Tensor) -> None:
        for noise in self._noise.kept.values():
            noise.keeps_gradient = True
        loss.backward()

    def update(self) -> None:
        """`optimizer.step()`, from the gradients that `backward` has kept."""
        upcoming = self._look_ahead() if self._misses < _MAX_MISSES else {}
        has_hooks = _torch.has_step_hooks(self._optimizer)
        draws: KeptDraws = {}
        for posterior, noise in self._noise.kept.items():
            if noise.drawn is not None and noise.drawn.suits_update() and not has_hooks:
                draws[posterior] = noise.drawn, int(upcoming[posterior].key) if upcoming else None
            else:
                noise.release()
        self._optimizer.kept_draws = draws
        self._optimizer.step()
        for posterior, (drawn, key) in draws.items():
            if drawn.grad is not None and key is not None:  # The fused update has taken it.
                upcoming[posterior].drawn = KeptDraw(drawn.mean, drawn.log_std, key, drawn.weight)
        self._noise = _Noise([], [], {})

    def _fresh_noise(self, posteriors: list[Posterior]) -> _Noise:
        holds, kept = dict(fresh_holds(posteriors)), {}
        for posterior, hold in holds.items():
            if posterior in self._kept and hold and isinstance(hold.value, KeyedNoise):
                kept[posterior] = KeptNoise(hold.value.key, *self._kept[posterior])
                holds[posterior] = Hold("noise", kept[posterior])
        return _Noise(posteriors, list(holds.items()), kept)

    def _look_ahead(self) -> dict[Posterior, KeptNoise]:
        """Draw the next step's noise, and put the generator back."""
        before = torch.get_rng_state()
        noise = self._fresh_noise(self._noise.posteriors)
        self._next = noise, before, torch.get_rng_state()
        torch.set_rng_state(before)
        return noise.kept

    def _take_next(self, posteriors: list[Posterior]) -> _Noise | None:
        """The noise that was drawn ahead, if drawing now would give the same."""
        if self._next is None:
            return None
        (noise, before, after), self._next = self._next, None
        if noise.posteriors != posteriors or not torch.equal(torch.get_rng_state(), before):
            self._misses += 1
            return None
        self._misses = 0
        torch.set_rng_state(after)
        return noise


def _keepable(
    posteriors: list[Posterior], objective: Objective
) -> dict[Posterior, tuple[Tensor, Tensor]]:
    """The mean and log std of each posterior whose draw can be kept."""
    pairs = {q: (q.mean, q.log_std) for q in posteriors if type(q) is GaussianPosterior}
    parameters = list(objective.parameters())
    # Only torch's CPU generator is put back, and other families may have noise of their own.
    if len(pairs) < len(posteriors) or not (are_plain(*parameters) and _are_on_cpu(parameters)):
        return {}
    # A write is noticed for a whole storage, so each parameter needs its own.
    users = Counter(parameter.untyped_storage() for parameter in parameters)
    return {
        q: pair
        for q, pair in pairs.items()
        if q.mean.numel() >= MIN_FAST_SIZE
        and all(p.requires_grad and users[p.untyped_storage()] == 1 for p in pair)
        and are_float_arrays(*pair)
        and _torch.WriteWatch(*pair).is_unwritten()
    }


def _are_on_cpu(tensors: list[torch.nn.Parameter]) -> bool:
    return all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
