"""Giving each component of a mixture its turn. Any other model has just one."""

import contextlib
import math
from typing import NamedTuple

from torch import nn

from bayesnn.posteriors import Posterior
from bayesnn.posteriors.mixture import Mixture, mixture_in, posteriors_by_component
from bayesnn.sampling.holds import is_free


class Turn(NamedTuple):
    """The part of a model that runs, and the posteriors that it draws from."""

    network: nn.Module
    posteriors: list[Posterior]
    mixture: Mixture | None = None
    component: int | None = None

    @property
    def free_posteriors(self) -> list[Posterior]:
        """Those whose draw no enclosing mode has decided."""
        return list(filter(is_free, self.posteriors))

    def taken(self) -> contextlib.AbstractContextManager[None]:
        if self.mixture is None:
            return contextlib.nullcontext()
        return self.mixture.choosing(self.component)


def turns_of(model: nn.Module) -> list[Turn]:
    """A turn for each component, or only for the one that `fixed_sample` holds."""
    mixture, posteriors = mixture_in(model), posteriors_by_component(model)
    if mixture is None:
        return [Turn(model, posteriors[0])]
    turns = [Turn(mixture[index], own, mixture, index) for index, own in enumerate(posteriors)]
    return turns if mixture.slot.hold is None else [turns[mixture.slot.hold]]


def any_turn(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """A context in which a mixture keeps to one component, chosen at random."""
    mixture = mixture_in(model)
    return contextlib.nullcontext() if mixture is None else mixture.choosing(mixture.pick())


def samples_each(num_samples: int, num_turns: int) -> int:
    """Rounded up, so that the components weigh the same."""
    return math.ceil(num_samples / num_turns)
