"""The way from a regression's targets to the scale that its network learns, and back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnn.likelihoods import AmountPrediction, NumericPrediction, RegressionPrediction

# Far from the data a network's outputs grow without limit, and their exponentials must stay finite.
_MAX_STDS, _MAX_LOG_NOISE = 12, 2.0
_MIN_CHANCE = 1e-3
# The range of the std over the mean. Above it, a wider gamma has a lower 95% quantile.
_RELATIVE_STDS = 1e-3, 3.0


class TargetTransform(NamedTuple):
    """The network learns (y − center) / scale, or with `is_log`, (log y − center) / scale.

    `center` and `scale` have a value for each target. The way back is in float64, so that a large
    center keeps its digits, and on the CPU, as not every device has that type.

    `is_never_negative` and `highest` set bounds. Each has a value for each target, or none.
    With `bounds_draws`, `highest` also limits each draw's mean amount above zero.
    """

    center: list[float]
    scale: list[float]
    is_log: bool = False
    is_never_negative: Sequence[bool] = ()
    highest: Sequence[float] = ()
    reversion: float = 0.0
    chances: Sequence[float] = ()
    relative_stds: Sequence[float] = ()
    bounds_draws: bool = False

    @classmethod
    def identity(cls, num_targets: int) -> "TargetTransform":
        """For counts, which a network learns as they are."""
        return cls([0.0] * num_targets, [1.0] * num_targets)

    def of_logs(self, targets: Tensor) -> "TargetTransform":
        """One that standardises the logarithms of these targets, of shape (examples, targets)."""
        std, center = torch.std_mean(targets.double().log(), 0)
        scale = std.where(std > 0, 1)
        return self._replace(center=center.tolist(), scale=scale.tolist(), is_log=True)

    def of_amounts(self, targets: Tensor, weights: Tensor) -> "TargetTransform":
        """One that divides by the mean amount above zero, and keeps what `reverted` needs."""
        shares, is_amount = weights.double() / weights.sum(), (targets > 0).double()
        chances = shares @ is_amount
        scale = (shares @ targets.double() / chances).where(chances > 0, 1)
        stds = (shares @ (is_amount * (targets / scale - 1).square()) / chances).nan_to_num().sqrt()
        return self._replace(
            scale=scale.tolist(),
            chances=chances.clamp(_MIN_CHANCE, 1 - _MIN_CHANCE).tolist(),
            relative_stds=stds.clamp(*_RELATIVE_STDS).tolist(),
        )

    def encode(self, targets: Tensor) -> Tensor:
        """From the user's units to the network's."""
        center, scale = self._tensors()
        return (((targets.log() if self.is_log else targets) - center) / scale).float()

    def decode(self, prediction: NumericPrediction) -> NumericPrediction:
        """From the network's units to the user's."""
        prediction = prediction.to("cpu").to(torch.float64)
        center, scale = self._tensors()
        if isinstance(prediction, AmountPrediction) and self.bounds_draws and self.highest:
            # Where an amount is unlikely, nothing trains its size, and one wild draw would swamp
            # the rest. A mean that is too high in a typical draw is left to `bounded`.
            means = prediction.means * scale
            ceiling = means.log().mean(0).exp().maximum(means.new_tensor(self.highest))
            return prediction.with_means(means.minimum(prediction.chances * ceiling))
        if not prediction.is_location_scale:  # Counts and amounts are never centred.
            return prediction.with_means(prediction.means * scale)
        if not self.is_log:
            return prediction.affine(center, scale)
        logs = center + scale * prediction.means.clamp(-_MAX_STDS, _MAX_STDS)
        return RegressionPrediction(
            logs, (scale * prediction.noise).clamp_max(_MAX_LOG_NOISE)
        ).exp()

    def bounded(self, prediction: NumericPrediction) -> NumericPrediction:
        """A decoded prediction, kept to what the training targets allow.

        A mean that is an exponential multiplies the effects of several large inputs, and can end
        far above every target. So it stops at `highest`.
        """
        if self.highest and not prediction.is_location_scale:
            return _lowered(prediction, prediction.means.new_tensor(self.highest))
        if any(self.is_never_negative):
            return prediction.censored(prediction.means.new_tensor(self.is_never_negative))
        return prediction

    def reverted(self, prediction: NumericPrediction, factors: Tensor) -> NumericPrediction:
        """A novel example's prediction falls back towards the typical target.

        An amount that is all but surely zero has no noise to widen, so it rises towards the
        training targets' own distribution. A high mean falls only by `reversion`: its logarithm's
        excess over the typical one is divided by factor ** `reversion`.
        """
        if not (self.chances or self.reversion):
            return prediction
        factors, center = factors.cpu().to(prediction.means)[:, None], self._tensors()[0]
        if self.chances and isinstance(prediction, AmountPrediction):
            scale, stds, chances = factors.new_tensor(
                [self.scale, self.relative_stds, self.chances]
            )
            prediction = prediction.raised(1 - 1 / factors, chances * scale, stds, chances)
            center = (chances * scale).log()
        if not self.reversion:
            return prediction
        excess = (prediction.mean.log() - center) / factors**self.reversion
        return _lowered(prediction, (center + excess).exp())

    def allowing(self, targets: Tensor, are_later: bool = False) -> "TargetTransform":
        """A copy without the bounds that these targets break. Only later ones can show growth."""
        if not len(targets):
            return self
        lows, highs = (ends.tolist() for ends in targets.aminmax(dim=0))
        signs = zip(self.is_never_negative, lows, strict=False)
        limits = zip(self.highest, highs, strict=False)
        return self._replace(
            is_never_negative=[was and low >= 0 for was, low in signs],
            highest=[math.inf if are_later and high > limit else limit for limit, high in limits],
        )

    def log_jacobian(self, targets: Tensor) -> float:
        """What a log density of the encoded `targets` gains in the user's units, summed."""
        total = -self._tensors()[1].log().sum() * len(targets)
        return float(total - targets.log().sum() if self.is_log else total)

    def _tensors(self) -> tuple[Tensor, ...]:
        return torch.tensor([self.center, self.scale], dtype=torch.float64, device="cpu").unbind()


def _lowered(prediction: NumericPrediction, ceiling: Tensor) -> NumericPrediction:
    """With no mean above `ceiling`. The networks may be right, so the std gains what is cut off."""
    mean, std = prediction.mean, prediction.std
    shares = (ceiling / mean).clamp_max(1)
    growth = (1 + (mean * (1 - shares) / std).square()).sqrt() / shares
    lowered = prediction.with_means(prediction.means * shares)
    return lowered.widened(growth.nan_to_num(1.0, 1.0))
