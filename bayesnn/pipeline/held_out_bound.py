"""The plain bound from rows that were held out, to set beside a certificate."""

from dataclasses import dataclass

import torch
from torch import nn

from bayesnn.data.splits import Splits
from bayesnn.evaluation.intervals import highest_rate
from bayesnn.pac_bayes.certificate import count_errors
from bayesnn.pac_bayes.examples import examples
from bayesnn.pac_bayes.gibbs import is_wrong
from bayesnn.pac_bayes.repeats import RepeatFinder
from bayesnn.sampling.calls import call_model
from bayesnn.sampling.evaluating import evaluating
from bayesnn.sampling.modes import posterior_mean


@dataclass(frozen=True)
class HeldOut:
    """Errors and Clopper–Pearson bounds: of the stochastic classifier, and of its means."""

    num_held_out: int
    test_error: float
    held_out_bound: float
    test_error_of_means: float
    held_out_bound_of_means: float


def held_out_bounds(model: nn.Module, splits: Splits, delta: float, allow_repeats: bool) -> HeldOut:
    """As in a certificate, each group counts once, and a repeat's successes do not count.

    A repeat is a test row that copies an earlier one, or one of the training inputs.
    """
    finder = RepeatFinder(model, splits.train[0])
    drawn, _, _ = count_errors(model, splits.test, 1, finder=finder)
    repeats = finder.repeats(splits.groups("test"), allow_repeats)
    with evaluating(model), posterior_mean(model):
        at_means = [
            is_wrong(call_model(model, x), y).cpu() for x, y in examples(model, splits.test)
        ]
    figures, count = [], int(repeats.firsts.sum())
    for wrong in drawn.double(), torch.cat(at_means).double():
        # Clopper and Pearson's bound needs one outcome from each group.
        errors = int(wrong[repeats.firsts | repeats.suspect].sum())
        successes = int((1 - wrong)[repeats.firsts].sum())
        figures += [wrong.mean().item(), float(highest_rate(errors, errors + successes, delta))]
    return HeldOut(count, *figures)
