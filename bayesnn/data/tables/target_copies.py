"""Finding a column that is a function of the target, and so is not known before it."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd

from bayesnn.data.tables.identifiers import is_steady

log = logging.getLogger(__name__)

# The least -log of the probability that a column fits the target so well by chance.
_LEAST_EVIDENCE = 20
_FEW_LEVELS, _FEWEST_ROWS, _FEW_ROWS = 10, 15, 60
# Rounding may leave this share of a function's variance among rows with one target.
_ROUNDING = 1e-4
# The targets thin out by this factor between the groups that a true cause sets apart.
_TROUGH = 3.5
_NEAR_COPY = 0.999


def target_copies(
    inputs: pd.DataFrame, targets: pd.DataFrame, times: list[str], trusted: list[str]
) -> Iterator[str]:
    """A message for each column that is a function of a target, unless every input is one.

    Both frames hold floats or pandas' categories. Of the `times`, only the gaps can be a copy.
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
    """Exports also write 0 or "none" in a cell that does not apply to the row's class."""
    if target.dtype == float or values.nunique() < 3:
        return values.isna()
    return values.isna() | values.isin([0] if values.dtype == float else ["none", "-", "0"])


def _is_function(values: pd.Series, target: pd.Series) -> bool:
    is_number, is_filled = values.dtype == float, values.notna().to_numpy()
    x = (values if is_number else values.cat.codes).to_numpy(dtype=float)[is_filled]
    y = (target if target.dtype == float else target.cat.codes).to_numpy(dtype=float)[is_filled]
    if len(x) < _FEWEST_ROWS or x.min() == x.max():
        return False
    levels, first, level_of, counts = np.unique(
        y, return_index=True, return_inverse=True, return_counts=True
    )
    if len(levels) < 2:
        return False
    is_exact, at_level = (x == x[first][level_of]).all(), x[first]
    is_discrete = target.dtype != float or len(levels) <= _FEW_LEVELS or _is_grid(levels)
    if is_exact and is_discrete and _surprise(at_level, counts) @ (counts - 1) > _LEAST_EVIDENCE:
        return True
    # Other targets may repeat only because a customer's rows do, so the order must show it.
    if target.dtype != float or not (is_exact or is_number):
        return False
    if not is_exact:
        at_level = np.bincount(level_of, x - x.mean()) / counts
        if (x - x.mean() - at_level[level_of]).var() > _ROUNDING * x.var():
            return False
    weights = counts / np.median(counts)
    return _follows(levels, at_level, weights, is_number)


def _follows(levels: np.ndarray, x: np.ndarray, weights: np.ndarray, is_number: bool) -> bool:
    """Whether `x`, at the sorted levels of the target, is a curve or a few bins."""
    cuts = np.flatnonzero(np.diff(x))
    if not len(cuts):
        return False
    pieces = len(cuts) + 1
    sizes, num_values = np.diff(np.r_[-1, cuts, len(x) - 1]), len(np.unique(x))
    # A bin may come twice, as the two tails do.
    are_bins = pieces == num_values or (pieces < 2 * num_values and sizes.min() >= 3)
    is_simple = are_bins and 3 * pieces < len(x)
    if is_number:
        rises = np.diff(x)[cuts] > 0
        runs = np.diff(np.flatnonzero(np.r_[True, rises[1:] != rises[:-1], True]))
        # Noise swaps neighbours, which makes short runs.
        if len(runs) == 1 or (len(runs) <= len(x) / 10 and (runs < 3).sum() <= len(cuts) / 50):
            is_simple, pieces = True, len(runs)
    evidence = _surprise(x, weights) @ weights - pieces * np.log(len(x))
    if not is_simple or evidence < _LEAST_EVIDENCE:
        return False
    if len(cuts) < 0.8 * len(x):
        return not _has_troughs(levels, cuts, weights)
    return not _is_sweep(levels, x)


def _is_sweep(levels: np.ndarray, x: np.ndarray) -> bool:
    """Whether the target follows `x`, and not `x` the target, as in a series or an experiment."""
    line = x[:-2] + (x[2:] - x[:-2]) * (levels[1:-1] - levels[:-2]) / (levels[2:] - levels[:-2])
    roughness = np.median(np.abs(x[1:-1] - line)) / np.median(np.abs(x[2:] - x[:-2]))
    signs = len(x) < _FEW_ROWS, is_steady(np.diff(levels))
    # Slight noise keeps the order of a few rows, or of a steady trend. A rank's roughness is 0.25.
    if roughness > 0.02:
        return any(signs) or (roughness < 0.15 and _is_grid(np.unique(x)))
    is_linear = abs(np.corrcoef(levels, x)[0, 1]) > 1 - _ROUNDING
    return not is_linear and (all(signs) or _is_grid(np.unique(x)))


def _is_grid(levels: np.ndarray) -> bool:
    steps = np.diff(levels)
    return np.isclose(steps, steps.min(), atol=0).mean() > 0.7


def _has_troughs(levels: np.ndarray, cuts: np.ndarray, weights: np.ndarray) -> bool:
    """Whether the targets form clusters. Bins of the target cut it where it is dense."""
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


def _surprise(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """-log of the share of the rows that have each value."""
    codes = np.unique(x, return_inverse=True)[1]
    return -np.log(np.bincount(codes, weights) / weights.sum())[codes]
