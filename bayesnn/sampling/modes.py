"""Sampling modes: context managers that decide what a posterior's `rsample` gives."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from bayesnn.posteriors import named_posteriors
from bayesnn.sampling.holds import Hold, held_noise, holding
from bayesnn.sampling.turns import any_turn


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
    with holding(holds), any_turn(model):
        yield
