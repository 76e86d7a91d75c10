"""The plain bound from rows that were held out, to set beside a certificate."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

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


def held_out_bounds(
    model: nn.Module, test: tuple[Tensor, Tensor], seen: Tensor, delta: float, allow_repeats: bool
) -> HeldOut:
    """As in a certificate, a repeat's errors count and its successes do not.

    A repeat is a test row that equals an earlier one, or one of the training inputs in `seen`.
    """
    finder = None if allow_repeats else RepeatFinder(model, seen)
    drawn, _, _ = count_errors(model, test, 1, finder=finder)
    is_repeat = finder.repeats().suspect if finder else torch.zeros_like(drawn, dtype=torch.bool)
    with evaluating(model), posterior_mean(model):
        at_means = [is_wrong(call_model(model, x), y).cpu() for x, y in examples(model, test)]
    figures = []
    for wrong in drawn.bool(), torch.cat(at_means):
        errors, successes = int(wrong.sum()), int((~wrong & ~is_repeat).sum())
        figures += [errors / len(wrong), float(highest_rate(errors, errors + successes, delta))]
    return HeldOut(int((~is_repeat).sum()), *figures)
