"""Fitting the tail of a prediction of amounts, which a gamma makes too light, to held-out rows."""

from torch import Tensor

from bayesnn.likelihoods import AmountPrediction, NumericPrediction
from bayesnn.predicting.calibration import Calibration, minimise

# The logarithms of the noise's factor and floor, and of the tail's odds, mean and std. One search
# starts with a log-normal that is like the gamma, and one with a rare one far above it.
_STARTS = (0.0, -1.0, 0.0, 0.0, 0.0), (-1.0, -1.0, -2.0, 1.0, 0.5)
_LIMITS, _PRIOR_STD = (3.0, 3.0, 10.0, 8.0, 4.0), 2.0
# In nats for each amount, on the squared logarithm of the variance over the squared error.
_VARIANCE_PENALTY = 0.05
# In nats over all amounts. Chance alone seldom gains more.
_MIN_GAIN = 3.0


def with_amount_tail(
    calibration: Calibration, prediction: NumericPrediction, targets: Tensor, weights: Tensor
) -> Calibration:
    """Fit each target's noise again with a log-normal tail, and keep that where it gains.

    `prediction` is before `calibration`. For any other family, `calibration` comes back unchanged.
    """
    if not isinstance(prediction, AmountPrediction):
        return calibration
    gammas = calibration.on_numbers(prediction).broadcast()
    columns = zip(*(field.unbind(-1) for field in gammas), strict=True)
    fits = [
        _fit(AmountPrediction(*fields), y, weights.to(gammas.means))
        for fields, y in zip(columns, targets.T, strict=True)
    ]
    pairs = zip(calibration.noise_scale, fits, strict=True)
    return calibration._replace(
        noise_scale=[scale * fit[0] for scale, fit in pairs],
        noise_floor=[fit[1] for fit in fits],
        amount_tail=[fit[2:] for fit in fits],
    )


def _fit(gammas: AmountPrediction, y: Tensor, weights: Tensor) -> list[float]:
    """One target's factor and floor for the noise, and its three `tail_` fields."""
    unchanged, rows = [1.0, 0.0, 0.0, 1.0, 1.0], (y > 0) & (weights > 0)
    if not rows.any():
        return unchanged
    shares, errors = weights[rows] / weights[rows].sum(), weights * (y - gammas.mean).square()
    count = 1 / shares.square().sum()  # Kish's number of amounts.
    # A sample usually understates a heavy tail, so a variance one standard error above the squared
    # error has no penalty.
    slack = errors.norm() / errors.sum()
    typical, limits = gammas.noise[:, rows].median(), weights.new_tensor(_LIMITS)

    def parts(free: Tensor) -> tuple[Tensor, ...]:
        factor, floor, odds, mean, std = free.clamp(-limits, limits).exp()
        return factor, typical * floor, odds / (1 + odds), mean, std

    def score(prediction: AmountPrediction) -> Tensor:
        """The NLL and a penalty. The far tail hardly moves the NLL, though it decides the std."""
        gap = (weights @ prediction.std.square() / errors.sum()).log()
        gap = gap - gap.clamp_min(0).minimum(slack)
        return _VARIANCE_PENALTY * gap.square() - shares @ prediction.take(rows).log_prob(y[rows])

    def loss(free: Tensor) -> Tensor:
        factor, floor, *tail = parts(free)
        tailed = gammas.with_noise((gammas.noise * factor).hypot(floor)).with_tail(*tail)
        return score(tailed) + (free / _PRIOR_STD).square().sum() / 2 / count

    ends = [minimise(lambda free: [loss(free)], start) for start in limits.new_tensor(_STARTS)]
    best = min(ends, key=lambda free: loss(free).item())
    gain = count * (score(gammas) - loss(best))
    return [part.item() for part in parts(best)] if gain > _MIN_GAIN else unchanged
