"""How the defaults model a numeric target, from its zeros, its skew and its noise."""

import math

import torch
from torch import Tensor

from bayesnn.data.splits import Splits
from bayesnn.data.tables.columns import MIN_ROWS_STORED
from bayesnn.pipeline.config import LikelihoodName
from bayesnn.pipeline.outputs import MIN_SHARE_OF_MEAN, first_non_count, fitted_targets

_MIN_SKEW, _MAX_SKEW_LEFT = 1.0, 0.8
# With a std below this share of the mean, a logarithm in float32 loses the target's digits.
_MIN_RELATIVE_STD = 1e-3
_MANY_ZEROS, _MAX_SMALL_COUNT = 0.1, 50
_MIN_VARIANCE_OVER_MEAN = 0.7  # A negative binomial's is at least 1, and the rest is for chance.
_MAX_LOG_NORMAL_BIAS, _MAX_LOG_SKEW, _OUTLIERS = 1.1, 0.3, 0.005
_RIDGE_ROWS, _RIDGE_FOLDS, _RIDGE_PENALTIES = 2000, 3, (0.1, 10.0, 1e3, 1e5)


def is_positive_and_skewed(splits: Splits) -> bool:
    """The schema's ranges are exact, where float32 is not."""
    targets = splits.schema.targets
    if not all(target.seen and target.seen.low > 0 for target in targets) or not _has_logs(splits):
        return False
    return any(map(_is_less_skewed_in_logs, _positive_targets(splits).T))


def is_far_from_log_normal(splits: Splits) -> bool:
    """Whether many tiny amounts, or a few huge ones, would bias a log-normal's mean."""
    if not is_positive_and_skewed(splits) or (fitted_targets(splits) < 0).any():
        return False
    errors = _winsorized(_ridge_residuals(splits, _positive_targets(splits).log()))
    biases = (errors.mean(0) + errors.var(0) / 2).exp() / errors.exp().mean(0)
    # A wide log-normal's sample mean is often that far off by chance, but its logs are not skewed.
    skews = biases.new_tensor(list(map(_skewness, errors.T)))
    has_tiny = (biases > _MAX_LOG_NORMAL_BIAS) & (skews < -_MAX_LOG_SKEW)
    has_huge = (1 / biases > _MAX_LOG_NORMAL_BIAS) & (skews > _MAX_LOG_SKEW)
    return bool((has_tiny | has_huge).any())


def likelihood_for_zeros(splits: Splits) -> LikelihoodName | None:
    """One with a mass at zero, if each target has zeros, and one has many or is skewed."""
    if not _has_logs(splits) or not all(t.seen and t.seen.low == 0 for t in splits.schema.targets):
        return None
    values = fitted_targets(splits)
    amounts = [column[column > 0] for column in values.T]
    if (values < 0).any() or not all(MIN_ROWS_STORED <= len(a) < len(values) for a in amounts):
        return None
    is_often_zero = min(map(len, amounts)) <= (1 - _MANY_ZEROS) * len(values)
    if not (is_often_zero or any(map(_is_less_skewed_in_logs, amounts))):
        return None
    are_whole = first_non_count(splits.schema, splits.train[1], splits.val[1]) is None
    if not (are_whole and 1.5 < values.max() <= _MAX_SMALL_COUNT):
        return "zero-inflated"
    # A score out of five is whole too, but has too little noise for a count.
    variances = _ridge_residuals(splits, values[: len(splits.train[1])]).square().mean(0)
    is_noisy = (variances > _MIN_VARIANCE_OVER_MEAN * values.mean(0)).any()
    return "negative-binomial" if is_noisy else None


def _ridge_residuals(splits: Splits, values: Tensor) -> Tensor:
    """Out of fold, on a sample of the training rows. `values` has a row for each of them."""
    from sklearn.linear_model import RidgeCV  # Predicting need not import these.
    from sklearn.model_selection import cross_val_predict
    from sklearn.preprocessing import StandardScaler

    step = math.ceil(len(values) / _RIDGE_ROWS)
    x, y = splits.train[0][::step].flatten(1).double(), values[::step].double()
    if len(y) < 2 * _RIDGE_FOLDS:
        return y - y.mean(0)
    inputs = StandardScaler().fit_transform(_winsorized(x).numpy())
    guesses = cross_val_predict(RidgeCV(_RIDGE_PENALTIES), inputs, y.numpy(), cv=_RIDGE_FOLDS)
    return y - torch.from_numpy(guesses).view_as(y).clamp(*y.aminmax(dim=0))


def _winsorized(values: Tensor) -> Tensor:
    """Each column's few extremes are moved in to its next values."""
    ordered, count = values.sort(0).values, math.ceil(_OUTLIERS * (len(values) - 1))
    return values.clamp(ordered[count], ordered[-1 - count])


def _positive_targets(splits: Splits) -> Tensor:
    """The training rows' targets, with none rounded down to zero."""
    least = MIN_SHARE_OF_MEAN * splits.schema.target_scale()[0]
    return fitted_targets(splits)[: len(splits.train[1])].maximum(least)


def _has_logs(splits: Splits) -> bool:
    """Whether there are numeric targets, none negative, whose logarithms keep their digits."""
    if not splits.schema.targets:
        return False
    mean, std = splits.schema.target_scale()
    is_negative = fitted_targets(splits) < -MIN_SHARE_OF_MEAN * mean
    return not (is_negative.any() or (std < _MIN_RELATIVE_STD * mean).any())


def _is_less_skewed_in_logs(amounts: Tensor) -> bool:
    if amounts.min() == amounts.max():
        return False
    before, after = _skewness(amounts), _skewness(amounts.log())
    return before > _MIN_SKEW and abs(after) < _MAX_SKEW_LEFT * before


def _skewness(values: Tensor) -> float:
    """`predict` loads this module, and SciPy is slow to import."""
    return float(((values - values.mean()) / values.std(correction=0)).pow(3).mean())
