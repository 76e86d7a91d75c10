"""What the predictions of numbers share. Each is an equal mixture, with a part for each draw."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from bayesnn.errors import require_fraction
from bayesnn.likelihoods.targets import (
    as_target,
    can_read,
    matched_target,
    require_present,
    require_real_targets,
)

_VALUES_AT_ONCE = 2**20


class NumericPrediction:
    """The base of named tuples whose fields have shape (draws, examples, ...), with `means` first.

    Its properties and methods give one value for each target, in shape (examples, ...).
    """

    __slots__ = ()
    means: Tensor

    @property
    def mean(self) -> Tensor:
        """The average of the draws' means."""
        return self.means.mean(0)

    @property
    def aleatoric(self) -> Tensor:
        """The variance of the noise."""
        raise NotImplementedError

    @property
    def epistemic(self) -> Tensor:
        """The variance of the mean across draws."""
        return self.means.var(0, correction=0)

    @property
    def std(self) -> Tensor:
        """The std of the target, from the noise and the weights together."""
        return (self.aleatoric + self.epistemic).sqrt()

    def log_prob(self, target: Tensor) -> Tensor:
        """The log density of each target value, or for a count its log probability."""
        target = as_target(target, self.means)
        if can_read(target):
            require_real_targets(target)
        return self._log_density(self._matched(target))

    def cdf(self, target: Tensor) -> Tensor:
        """The probability of a value up to each target value."""
        target = as_target(target, self.means)
        if can_read(target):
            require_present(target)
        return self._cdf(self._matched(target))

    def quantile(self, level: float) -> Tensor:
        """The mixture's own quantile, not that of a Gaussian with its mean and std."""
        raise NotImplementedError

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The bounds of the central interval that holds `level` of the probability."""
        require_fraction("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def _each_cdf(self, point: Tensor, *fields: Tensor) -> Tensor:
        raise NotImplementedError

    def _each_log_density(self, point: Tensor, *fields: Tensor) -> Tensor:
        raise NotImplementedError

    def _matched(self, target: Tensor) -> Tensor:
        return matched_target(target, self.means.shape[1:]).to(self.means.device)

    def _cdf(self, point: Tensor) -> Tensor:
        parts = (self._each_cdf(point, *fields).sum(0) for fields in self._few_draws_at_a_time())
        return functools.reduce(torch.add, parts) / len(self.means)

    def _log_density(self, point: Tensor) -> Tensor:
        draws = self._few_draws_at_a_time()
        parts = (self._each_log_density(point, *fields).logsumexp(0) for fields in draws)
        return functools.reduce(torch.logaddexp, parts) - math.log(len(self.means))

    def _few_draws_at_a_time(self) -> Iterator[tuple[Tensor, ...]]:
        """Slices for running sums, whose temporaries do not grow with the number of draws."""
        size, fields = len(self.means), list[Tensor](self)  # type: ignore[call-overload]
        if not torch.compiler.is_compiling():
            size = max(1, _VALUES_AT_ONCE // max(self.means[0].numel(), 1))
        return zip(*(field.expand_as(self.means).split(size) for field in fields), strict=True)


def stacked(draws: Iterable[Any]) -> Any:
    """One prediction, from the fields of each draw."""
    draws = list(draws)
    return type(draws[0])(*map(torch.stack, zip(*draws, strict=True)))


def bisect(is_below: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """Where `is_below` turns false, between `low` and `high`. Each halving gains one bit."""
    for _ in range(round(-math.log2(torch.finfo(low.dtype).eps)) + 1):
        middle = (low + high) / 2
        goes_up = is_below(middle)
        low, high = middle.where(goes_up, low), high.where(goes_up, middle)
    return (low + high) / 2
