"""Sampling modes: context managers that decide what a posterior's `rsample` gives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch import nn

from bayesnn.posteriors import Posterior, named_posteriors
from bayesnn.posteriors.mixture import mixture_in
from bayesnn.posteriors.slot import Hold

Holds = Sequence[tuple[Posterior, Hold | None]]


@contextmanager
def posterior_mean(model: nn.Module) -> Iterator[None]:
    """A context in which every weight is its mean. Modes nest, and the innermost one wins.

    Args:
        model: the module whose posteriors are held.
    """
    with holding([(posterior, Hold("mean")) for _, posterior in named_posteriors(model)]):
        yield


@contextmanager
def fixed_sample(model: nn.Module) -> Iterator[None]:
    """A context in which every call uses one draw of the weights, whatever the layers' estimator.

    It is the noise that is held, so gradients reach the means and stds. A `Mixture` keeps to one
    component.

    Args:
        model: the module whose posteriors are held.
    """
    holds = [(posterior, held_noise(posterior)) for _, posterior in named_posteriors(model)]
    mixture = mixture_in(model)
    with holding(holds), nullcontext() if mixture is None else mixture.choosing(mixture.pick()):
        yield


@contextmanager
def holding(holds: Holds) -> Iterator[None]:
    """Put each hold in force for the block, then restore the one before it."""
    previous = [(posterior, posterior.hold) for posterior, _ in holds]
    set_holds(holds)
    try:
        yield
    finally:
        set_holds(previous)


def set_holds(holds: Holds) -> None:
    for posterior, hold in holds:
        posterior.slot.set(hold)


def held_noise(posterior: Posterior) -> Hold:
    """A hold of one fresh draw, through which gradients reach the posterior."""
    return Hold("noise", posterior.noise())


def is_free(posterior: Posterior) -> bool:
    """Whether no enclosing `with` block has decided the posterior's draw."""
    hold = posterior.hold
    return hold is None or hold.owner is not None
