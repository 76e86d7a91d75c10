"""Columns that leak the target: functions of it, and numbers that only identify the row."""

import itertools
import logging
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from bayesnn.data.tables.dates import YEARS
from bayesnn.errors import InputError

log = logging.getLogger(__name__)


# A copy must fit the target so well that its chance is below exp(-this).
_MIN_EVIDENCE = 20
_FEW_LEVELS, _MIN_ROWS, _FEW_ROWS = 10, 15, 60
# Rounding may leave this share of a function's variance among rows with one target.
_ROUNDING = 1e-4
# A true cause splits the target into clusters, with a density this many times lower between them.
_TROUGH = 3.5
_NEAR_COPY = 0.999

_ID_WORDS = {"id", "uid", "uuid", "pk", "rowid", "unnamed"}
_ROW_NUMBER_NAME = re.compile(
    r"(row|record|serial|line|case|sample|obs|level|s|sr|sl)? ?(index|idx|no|nr|num|number|0|n)?"
    r"|column 1"
)
_TIME_WORDS = {"t", "time", "step", "hour", "day", "week", "month", "quarter", "year", "period"}
_NUM_BLOCKS, _MAX_OUTPUTS = 24, 5
# The chance that a useless row number is kept, and that it raises an error.
_P_KEPT, _P_ERROR = 0.005, 1e-5


def target_copies(
    inputs: pd.DataFrame, targets: pd.DataFrame, times: list[str], trusted: list[str]
) -> Iterator[str]:
    """An error message for each input that is a function of a target, unless they all are.

    Both frames hold floats or categoricals. In the date columns, `times`, only the pattern of gaps
    is checked. The `trusted` columns give no message.
    """
    pairs = {
        name: target.name
        for (name, values), (_, target) in itertools.product(inputs.items(), targets.items())
        if _is_function(_is_unfilled(values, target).astype("category"), target)
        or (name not in times and _is_function(values, target))
    }
    if len(pairs) == inputs.shape[1]:  # Such as y = 2x. There is nothing else to predict from.
        pairs = {}
    for name, target_name in pairs.items():
        if name not in trusted:
            yield (
                f"column {name!r} is an exact function of the target {target_name!r}; pass --drop "
                f"{name!r} if it is not known when you predict, or --keep {name!r} if it is"
            )
    numbers = inputs.drop(columns=[*pairs, *times, *trusted], errors="ignore").select_dtypes(float)
    for _, target in targets.select_dtypes(float).items() if inputs.shape[1] > 1 else ():
        ranks = numbers.loc[:, numbers.count() >= _FEW_ROWS].rank()
        ranks = ranks.loc[:, ranks.std() > 0]
        for name in ranks.columns[ranks.corrwith(target.rank()).abs() > _NEAR_COPY]:
            log.warning(
                "Column %r alone gives the target almost exactly; if it is not known when you "
                "predict, use --drop.",
                name,
            )


def _is_unfilled(values: pd.Series, target: pd.Series) -> pd.Series:
    """Which cells are gaps, or the 0 or "none" that exports write where a cell does not apply."""
    if target.dtype == float or values.nunique() < 3:
        return values.isna()
    return values.isna() | values.isin([0] if values.dtype == float else ["none", "-", "0"])


def _is_function(values: pd.Series, target: pd.Series) -> bool:
    """Whether the target determines the values, more exactly than chance allows."""
    is_number, is_filled = values.dtype == float, values.notna().to_numpy()
    x = (values if is_number else values.cat.codes).to_numpy(dtype=float)[is_filled]
    y = (target if target.dtype == float else target.cat.codes).to_numpy(dtype=float)[is_filled]
    if len(x) < _MIN_ROWS or x.min() == x.max():
        return False
    levels, first, level_of, counts = np.unique(
        y, return_index=True, return_inverse=True, return_counts=True
    )
    if len(levels) < 2:
        return False
    is_exact, at_level = (x == x[first][level_of]).all(), x[first]
    is_discrete = target.dtype != float or len(levels) <= _FEW_LEVELS or _is_grid(levels)
    if is_exact and is_discrete and _surprisal(at_level, counts) @ (counts - 1) > _MIN_EVIDENCE:
        return True
    # A continuous target may repeat only because a customer's rows do, so require a pattern too.
    if target.dtype != float or not (is_exact or is_number):
        return False
    if not is_exact:
        at_level = np.bincount(level_of, x - x.mean()) / counts
        if (x - x.mean() - at_level[level_of]).var() > _ROUNDING * x.var():
            return False
    weights = counts / np.median(counts)
    return _is_curve_or_bins(levels, at_level, weights, is_number)


def _is_curve_or_bins(
    levels: np.ndarray, x: np.ndarray, weights: np.ndarray, is_number: bool
) -> bool:
    """Whether `x`, taken at the target's sorted `levels`, is a smooth curve or a few bins."""
    cuts = np.flatnonzero(np.diff(x))
    if not len(cuts):
        return False
    pieces = len(cuts) + 1
    sizes, num_values = np.diff(np.r_[-1, cuts, len(x) - 1]), len(np.unique(x))
    # A value may label two bins, such as both tails.
    are_bins = pieces == num_values or (pieces < 2 * num_values and sizes.min() >= 3)
    is_simple = are_bins and 3 * pieces < len(x)
    if is_number:
        rises = np.diff(x)[cuts] > 0
        runs = np.diff(np.flatnonzero(np.r_[True, rises[1:] != rises[:-1], True]))
        # Noise swaps neighbours, which makes short runs.
        if len(runs) == 1 or (len(runs) <= len(x) / 10 and (runs < 3).sum() <= len(cuts) / 50):
            is_simple, pieces = True, len(runs)
    evidence = _surprisal(x, weights) @ weights - pieces * np.log(len(x))
    if not is_simple or evidence < _MIN_EVIDENCE:
        return False
    if len(cuts) < 0.8 * len(x):
        return not _has_troughs(levels, cuts, weights)
    return not _is_swept_input(levels, x)


def _is_swept_input(levels: np.ndarray, x: np.ndarray) -> bool:
    """Whether `x` is the cause and not the copy, as in a time series or a parameter sweep."""
    line = x[:-2] + (x[2:] - x[:-2]) * (levels[1:-1] - levels[:-2]) / (levels[2:] - levels[:-2])
    roughness = np.median(np.abs(x[1:-1] - line)) / np.median(np.abs(x[2:] - x[:-2]))
    signs = len(x) < _FEW_ROWS, _is_steady(np.diff(levels))
    # Slight noise keeps the order of a few rows, or of a steady trend. A rank's roughness is 0.25.
    if roughness > 0.02:
        return any(signs) or (roughness < 0.15 and _is_grid(np.unique(x)))
    is_linear = abs(np.corrcoef(levels, x)[0, 1]) > 1 - _ROUNDING
    return not is_linear and (all(signs) or _is_grid(np.unique(x)))


def _is_grid(levels: np.ndarray) -> bool:
    steps = np.diff(levels)
    return np.isclose(steps, steps.min(), atol=0).mean() > 0.7


def _has_troughs(levels: np.ndarray, cuts: np.ndarray, weights: np.ndarray) -> bool:
    """Whether the target is sparse at the cuts. Mere bins cut it where it is dense."""
    bins, ratios = np.split(levels, cuts + 1), []
    for cut, left, right in zip(cuts, bins, bins[1:], strict=False):
        is_point = [len(left) == 1 and weights[cut] >= 5, len(right) == 1 and weights[cut + 1] >= 5]
        if any(is_point):  # Such as a flag for a target of zero.
            ratios.append(0.0)
        elif inside := [_spacing(part) for part in (left, right) if len(part) > 1]:
            reach = min(3, len(left) // 5, len(right) // 5)
            around = (right[reach] - left[-1 - reach]) / (2 * reach + 1)
            # A cut tends to fall between neighbours that are far apart.
            ratios.append(max(around, (right[0] - left[-1]) / 2.5) / max(inside))
    return bool(np.median(ratios) > _TROUGH)


def _spacing(levels: np.ndarray) -> float:
    """The mean distance between neighbours in the middle half."""
    skipped = len(levels) // 4
    return float(np.diff(levels[skipped : len(levels) - skipped]).mean())


def _surprisal(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, -log of the share of rows that have its value."""
    codes = np.unique(x, return_inverse=True)[1]
    return -np.log(np.bincount(codes, weights) / weights.sum())[codes]


def are_years(values: pd.Series) -> bool:
    filled = values.dropna()
    return bool((filled % 1 == 0).all() and filled.between(*YEARS).all())


def may_be_row_id(values: pd.Series) -> bool:
    """Whether the values are whole and distinct, and either count the rows or are named an ID."""
    if values.dtype != float or not (values.dropna() % 1 == 0).all():
        return False
    is_named = is_named_row_id(values)
    if not is_named and (are_years(values) or not _counts_rows(values)):
        return False
    return values.nunique() > 0.9 * len(values)


def reason_to_drop_row_id(
    values: pd.Series, targets: pd.DataFrame, others: pd.DataFrame
) -> str | None:
    """Why to leave out a column that `may_be_row_id`, or None to keep it.

    It raises if only the user can decide. `targets` are those of the training rows, and `others`
    are the other inputs for a sample of those rows. Both hold floats or categoricals.
    """
    name, is_named, is_counter = values.name, is_named_row_id(values), _counts_rows(values)
    fix = f"pass --drop {name!r} if it only numbers the rows, or --keep {name!r} to use it"
    numbers = values[targets.index].dropna().drop_duplicates().sort_values()
    targets = targets.loc[numbers.index]
    if any(_is_sorted(target, numbers, is_named) for _, target in targets.items()):
        has_classes = targets.dtypes.iloc[0] == "category"
        if is_named or (has_classes and _is_dense(values) and not _TIME_WORDS & set(_words(name))):
            return "it numbers rows that are sorted by the target"
        raise InputError(f"the target is sorted along column {name!r}, which leaks it; {fix}")
    if not is_named and not _is_dense(values):  # The file is sorted by a measurement.
        return None
    rows = targets.index[targets.index.isin(others.index)]
    p_value = _p_value_of_trend(unexplained(others.loc[rows], targets.loc[rows]))
    if is_named and is_counter and p_value < _P_ERROR:
        raise InputError(f"column {name!r} looks like an ID, but the target follows it; {fix}")
    if p_value < _P_KEPT and not (is_named and is_counter):
        return None
    return "it identifies the row, and says nothing of the target"


def _is_steady(steps: np.ndarray) -> bool:
    """Whether the steps are as even as a trend's. In a sorted sample their std is their mean."""
    return bool(steps.std() < 0.6 * abs(steps.mean()))


def _words(name: object) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())


def is_named_row_id(values: pd.Series) -> bool:
    """Whether the column has a name such as "id", "row_no" or "Unnamed: 0"."""
    words = _words(values.name)
    if _TIME_WORDS & set(words) or (not words and str(values.name) != "#"):
        return False
    return bool(_ID_WORDS & set(words)) or _ROW_NUMBER_NAME.fullmatch(" ".join(words)) is not None


def _counts_rows(values: pd.Series) -> bool:
    filled = values.dropna()
    return _is_dense(filled) or filled.is_monotonic_increasing or filled.is_monotonic_decreasing


def _is_dense(values: pd.Series) -> bool:
    return bool(values.max() - values.min() < 1.25 * values.count())


def _is_sorted(target: pd.Series, numbers: pd.Series, is_named: bool) -> bool:
    """Whether the target is sorted along the numbers, or stands in a few blocks that each are."""
    if target.dtype == "category":
        codes, shares = target.cat.codes.to_numpy(), target.value_counts(normalize=True)
        changes, by_chance = (np.diff(codes) != 0).sum(), len(codes) * (1 - (shares**2).sum())
        return 0 < changes <= max((shares > 0).sum() - 1, by_chance / 8) and by_chance > 2 * changes
    steps = np.diff(target.to_numpy())
    steps = steps if (steps > 0).sum() > (steps < 0).sum() else -steps
    forward, back = steps[steps >= 0], -steps[steps < 0]
    if not forward.any() or len(back) > 0.15 * len(steps):
        return False
    slopes = steps / np.diff(numbers)
    if _is_steady(slopes):  # A steady trend is real, unless it is exact and along an ID.
        return is_named and np.allclose(slopes, slopes[0], atol=0)
    # A new sorted block starts with a large step back. Noise on a trend makes small ones.
    is_rare = len(back) <= 0.3 * (forward > 0).sum()
    return not len(back) or (is_rare and np.median(back) > 3 * forward.mean())


def as_outputs(targets: pd.DataFrame) -> np.ndarray:
    """A few columns of floats: the widest targets, or flags for the commonest classes."""
    y = pd.get_dummies(targets).to_numpy(dtype=float)
    return y[:, np.argsort(-y.var(0), kind="stable")[:_MAX_OUTPUTS]]


def unexplained(others: pd.DataFrame, targets: pd.DataFrame) -> np.ndarray:
    """The targets' residuals given the other columns. A weak trend is easier to see in them."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.linear_model import RidgeCV

    y = as_outputs(targets)
    if others.empty:
        return y
    x = pd.get_dummies(pd.DataFrame({name: _common_categories(c) for name, c in others.items()}))
    x = x.astype(float).loc[:, lambda frame: frame.std() > 0]
    if x.empty or len(y) < _NUM_BLOCKS:
        return y
    x = ((x - x.mean()) / x.std()).fillna(0).to_numpy()
    y = y - RidgeCV(np.logspace(-2, 4, 7)).fit(x, y).predict(x).reshape(y.shape)
    forest = ExtraTreesRegressor(40, min_samples_leaf=3, max_features=min(x.shape[1], 10))
    forest.set_params(bootstrap=True, oob_score=True, random_state=0)
    return y - forest.fit(x, y if y.shape[1] > 1 else y[:, 0]).oob_prediction_.reshape(y.shape)


def _common_categories(values: pd.Series) -> pd.Series:
    if values.dtype != "category":
        return values
    counts = values.value_counts().head(20)
    return values.cat.set_categories(counts.index[counts >= 5].tolist())


def _p_value_of_trend(residuals: np.ndarray) -> float:
    """The p-value of a trend in the residuals' mean or magnitude, along the rows.

    It is fitted to the means of blocks, since neighbouring rows may not be independent.
    """
    both = np.c_[residuals, np.abs(residuals - residuals.mean(0))]
    count = min(_NUM_BLOCKS, len(both))
    if count < 10:
        return _P_ERROR  # Too few rows to call it useless.
    means = np.array([block.mean(0) for block in np.array_split(both, count)])
    means = means[:, means.std(0) > 1e-9 * np.abs(both).max()]
    p_values = [1.0]
    for degree in 1, 3, count // 3:
        basis = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, count), degree)
        left = means - basis @ np.linalg.lstsq(basis, means, rcond=None)[0]
        explained = (1 - left.var(0) / means.var(0)).clip(0, 1)
        p_values += stats.beta.sf(explained, degree / 2, (count - degree - 1) / 2).tolist()
    return min(p_values) * len(p_values)
