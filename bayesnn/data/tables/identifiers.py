"""Telling a number that only identifies its row from one that is of use."""

import re

import numpy as np
import pandas as pd
from scipy import stats

from bayesnn.data.tables.dates import YEARS
from bayesnn.errors import InputError

_ID_WORDS = {"id", "uid", "uuid", "pk", "rowid", "unnamed"}
_ID_NAME = re.compile(
    r"(row|record|serial|line|case|sample|obs|level|s|sr|sl)? ?(index|idx|no|nr|num|number|0|n)?"
    r"|column 1"
)
_TIME_WORDS = {"t", "time", "step", "hour", "day", "week", "month", "quarter", "year", "period"}
_NUM_BLOCKS, _MOST_OUTPUTS = 24, 5
# The chance that a useless number is kept, and that it stops training.
_P_KEPT, _P_STOPS = 0.005, 1e-5


def are_years(values: pd.Series) -> bool:
    filled = values.dropna()
    return bool((filled % 1 == 0).all() and filled.between(*YEARS).all())


def may_identify(values: pd.Series) -> bool:
    """Whether the values are whole and distinct, and either count the rows or are named an ID."""
    if values.dtype != float or not (values.dropna() % 1 == 0).all():
        return False
    is_named = is_named_id(values)
    if not is_named and (are_years(values) or not _counts_rows(values)):
        return False
    return values.nunique() > 0.9 * len(values)


def why_useless(values: pd.Series, targets: pd.DataFrame, others: pd.DataFrame) -> str | None:
    """Why to leave out a column that `may_identify` its rows. An undecided one is an error.

    `targets` are of the training rows, and `others` are the other inputs of a sample of those.
    Both hold floats or pandas' categories.
    """
    name, is_named, is_counter = values.name, is_named_id(values), _counts_rows(values)
    choice = f"pass --drop {name!r} if it only numbers the rows, or --keep {name!r} to use it"
    numbers = values[targets.index].dropna().drop_duplicates().sort_values()
    targets = targets.loc[numbers.index]
    if any(_is_sorted(target, numbers, is_named) for _, target in targets.items()):
        has_classes = targets.dtypes.iloc[0] == "category"
        if is_named or (has_classes and _is_dense(values) and not _TIME_WORDS & set(_words(name))):
            return "it numbers rows that are sorted by the target"
        raise InputError(f"the target is sorted along column {name!r}, which leaks it; {choice}")
    if not is_named and not _is_dense(values):  # A measurement that the file is sorted by.
        return None
    rows = targets.index[targets.index.isin(others.index)]
    p_value = _p_value_of_trend(_residuals(others.loc[rows], targets.loc[rows]))
    if is_named and is_counter and p_value < _P_STOPS:
        raise InputError(f"column {name!r} looks like an ID, but the target follows it; {choice}")
    if p_value < _P_KEPT and not (is_named and is_counter):
        return None
    return "it identifies the row, and says nothing of the target"


def is_steady(steps: np.ndarray) -> bool:
    """Whether the steps are a trend's. A sorted sample's have a std as large as their mean."""
    return bool(steps.std() < 0.6 * abs(steps.mean()))


def _words(name: object) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())


def is_named_id(values: pd.Series) -> bool:
    words = _words(values.name)
    if _TIME_WORDS & set(words) or (not words and str(values.name) != "#"):
        return False
    return bool(_ID_WORDS & set(words)) or _ID_NAME.fullmatch(" ".join(words)) is not None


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
    if is_steady(slopes):  # With no noise at all, an ID's trend is no measurement.
        return is_named and np.allclose(slopes, slopes[0], atol=0)
    # A new block starts far back, where noise on a trend steps back only a little.
    is_rare = len(back) <= 0.3 * (forward > 0).sum()
    return not len(back) or (is_rare and np.median(back) > 3 * forward.mean())


def _residuals(others: pd.DataFrame, targets: pd.DataFrame) -> np.ndarray:
    """What the other columns leave of the targets, in which a weak trend shows."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.linear_model import RidgeCV

    y = pd.get_dummies(targets).to_numpy(dtype=float)
    y = y[:, np.argsort(-y.var(0), kind="stable")[:_MOST_OUTPUTS]]
    x = pd.get_dummies(pd.DataFrame({name: _few_levels(c) for name, c in others.items()}))
    x = x.astype(float).loc[:, lambda frame: frame.std() > 0]
    if x.empty or len(y) < _NUM_BLOCKS:
        return y
    x = ((x - x.mean()) / x.std()).fillna(0).to_numpy()
    y = y - RidgeCV(np.logspace(-2, 4, 7)).fit(x, y).predict(x).reshape(y.shape)
    forest = ExtraTreesRegressor(40, min_samples_leaf=3, max_features=min(x.shape[1], 10))
    forest.set_params(bootstrap=True, oob_score=True, random_state=0)
    return y - forest.fit(x, y if y.shape[1] > 1 else y[:, 0]).oob_prediction_.reshape(y.shape)


def _few_levels(values: pd.Series) -> pd.Series:
    if values.dtype != "category":
        return values
    counts = values.value_counts().head(20)
    return values.cat.set_categories(counts.index[counts >= 5].tolist())


def _p_value_of_trend(residuals: np.ndarray) -> float:
    """The p-value of a trend in the residuals' mean or size, in the order of the rows.

    It is fitted to the means of blocks, since neighbours may be copies, or of one customer.
    """
    both = np.c_[residuals, np.abs(residuals - residuals.mean(0))]
    count = min(_NUM_BLOCKS, len(both))
    if count < 10:
        return _P_STOPS  # Too few rows to call it useless.
    means = np.array([block.mean(0) for block in np.array_split(both, count)])
    means = means[:, means.std(0) > 1e-9 * np.abs(both).max()]
    p_values = [1.0]
    for degree in 1, 3, count // 3:
        basis = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, count), degree)
        left = means - basis @ np.linalg.lstsq(basis, means, rcond=None)[0]
        explained = (1 - left.var(0) / means.var(0)).clip(0, 1)
        p_values += stats.beta.sf(explained, degree / 2, (count - degree - 1) / 2).tolist()
    return min(p_values) * len(p_values)
