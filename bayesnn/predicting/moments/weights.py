"""A mean-field posterior, as the random value that its layer reads."""

import math

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.kernels.reference import at_least_float32
from bayesnn.posteriors import GaussianPosterior, Posterior
from bayesnn.predicting.moments.moments import Moments, unlinked
from bayesnn.predicting.moments.reuse import reused
from bayesnn.predicting.moments.values import NoRuleError, Value


class Weights(Value):
    def __init__(self, posterior: Posterior, model: torch.nn.Module) -> None:
        self.posterior, self._model = posterior, model
        if not posterior.is_diagonal_gaussian:
            raise NoRuleError(f"{self.name()}, a {type(posterior).__name__}")
        super().__init__(posterior.mean)

    @property
    def is_weight(self) -> bool:
        return True

    def moments(self) -> Moments:
        if self._moments is None:
            q = self.posterior
            mean = _precise(self.like)
            is_plain = type(q) is GaussianPosterior and q.fixed_row is None
            variance = _variance(q.log_std, mean.dtype) if is_plain else q.variance(mean.dtype)  # type: ignore[arg-type]
            self._moments = unlinked(mean, variance)
            self._moments.is_weight = True
        return self._moments

    def rows(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The means and variances of some rows, at a cost that does not grow with the table."""
        q, mean = self.posterior, _precise(F.embedding(indices, self.like))
        if type(q) is not GaussianPosterior:
            return mean, F.embedding(indices, q.variance(mean.dtype))
        variance = _variance(F.embedding(indices, q.log_std), mean.dtype)
        if q.fixed_row is not None:
            variance = variance * (indices != q.fixed_row).unsqueeze(-1)
        return mean, variance

    def name(self) -> str:
        names = (name for name, each in self._model.named_modules() if each is self.posterior)
        return next(names)


def exp(x: Tensor, factor: float) -> Tensor:
    """exp(factor × x). Base 2 is several times faster in torch, and slower in ONNX Runtime."""
    if torch.compiler.is_exporting():
        return torch.exp(x * factor)
    return (x * (factor / math.log(2))).exp2_()


@reused
def _variance(log_std: Tensor, dtype: torch.dtype) -> Tensor:
    return exp(log_std if log_std.dtype == dtype else log_std.to(dtype), 2)


def _precise(mean: Tensor) -> Tensor:
    dtype = at_least_float32(mean.dtype)
    return mean if mean.dtype == dtype else mean.to(dtype)
