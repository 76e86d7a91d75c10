"""Finding the key: the columns that tell which customer, patient or specimen a row is about.

The evidence is a column's name, how its values repeat, and whether the rows that share a value
share more of the target than their inputs explain. `codes` are always from `value_codes`.
"""

import re

import numpy as np
import pandas as pd

from bayesnn.groups.ids import equal_rows, first_rows, group_sizes, num_pairs, numbered

# Two numbers agree if they are equal when rounded to this many steps per std.
STEPS_PER_STD, _COARSE_STEPS = 2**14, 4
_MAX_ROWS, _MAX_COLUMNS, _NUM_QUERIES = 50_000, 48, 200
_MIN_GROUPS, _MIN_UNNAMED_GROUPS = 8, 20
# Rows that agree in the rest of a key agree in its last column this many times as often as chance.
_MIN_LIFT = 10
MAX_ROWS_PER_UNNAMED, _MAX_COMMON_SHARE = 30, 0.25
# Groups that hold a smaller share of the rows hardly affect an interval's coverage.
_MIN_SHARE = 0.05
_MAX_INPUTS, _MIN_VALUES = 100, 10
# Rows that share an ID differ by at most this share of what rows with neighbouring IDs do.
_MAX_VARIANCE_RATIO, _MIN_Z = 0.75, 4.5
# Names of an entity's ID. A row number's names, such as "index", are not among them.
_ENTITY_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z]I[dD]$|(?i:^(customer|client|user|patient"
    r"|subject|participant|person|member|student|employee|household|account|device|session)"
    r"[\W_]?(id|no|nr|num|number|name|code|key)?$)"
)


def value_codes(values: pd.DataFrame) -> np.ndarray:
    """For each column, integer codes that are equal where cells agree, and rise with the value."""
    codes = np.empty(values.shape, np.int32, order="F")
    for index, (_, column) in enumerate(values.items()):
        if is_number(column) and not (column.dropna() % 1 == 0).all():
            column = (column * (STEPS_PER_STD / robust_std(column))).round()
        codes[:, index] = pd.factorize(column, sort=True, use_na_sentinel=False)[0]
    return codes


def is_number(column: pd.Series) -> bool:
    return pd.api.types.is_float_dtype(column)


def robust_std(column: pd.Series) -> float:
    """A std that a few wild values do not inflate, and that is never 0."""
    stds = column.clip(*column.quantile([0.01, 0.99])).std(ddof=0), column.std(ddof=0), 1.0
    return next(std for std in stds if std > 0)


def named_ids(values: pd.DataFrame, codes: np.ndarray) -> list[int]:
    """The positions of the columns that are named as an ID and repeat, the finest first."""
    return [
        index
        for index in _finest_first(codes)
        if _ENTITY_ID_NAME.search(str(values.columns[index]))
        and _repeats(codes[:, index], _MIN_GROUPS)
    ]


def unnamed_ids(values: pd.DataFrame, codes: np.ndarray) -> list[int]:
    """The positions of the columns that have only a few rows for each value, the finest first."""
    min_groups = max(_MIN_UNNAMED_GROUPS, len(codes) / MAX_ROWS_PER_UNNAMED)
    max_rows = min(MAX_ROWS_PER_UNNAMED, len(codes) / 10)

    def has_common_values(index: int) -> bool:
        """A town or a brand has some common values beside its many rare ones. An ID has not."""
        is_common = (group_sizes(codes[:, index]) > max_rows) & values.iloc[:, index].notna()
        return not is_number(values.iloc[:, index]) and is_common.mean() > _MAX_COMMON_SHARE

    repeating = (index for index in _finest_first(codes) if _repeats(codes[:, index], min_groups))
    return [index for index in repeating if not has_common_values(index)]


def shared_columns(values: pd.DataFrame, codes: np.ndarray) -> list[int]:
    """The positions of columns in which rows agree all at once, far more often than by chance.

    Nearest neighbours propose them. They are a key if rows that agree in all but one agree exactly
    in that one too, as in a customer's traits. Columns that are merely correlated only come close.
    """
    rows = np.random.default_rng(0).permutation(len(codes))[:_MAX_ROWS]
    if len(rows) < 2 * _MIN_GROUPS:
        return []
    codes = codes[rows]
    chances = np.array([_chance_of_agreeing(column) for column in codes.T])
    varying = [i for i in np.argsort(chances, kind="stable") if 0 < chances[i] < 1]
    # A column that hardly repeats cannot be part of a key, so it goes last.
    varying.sort(key=lambda index: not _repeats(codes[:, index], 2))
    usable = _without_derived(values.iloc[rows], np.array(varying[:_MAX_COLUMNS], int))
    if len(usable) < 2:
        return []
    codes, chances = codes[:, usable], chances[usable]
    # Weighted by surprisal, a few rare shared values stand out; unweighted, many common ones.
    proposals = _proposals(codes, -np.log(chances)) + _proposals(codes, np.ones(len(chances)))
    keys = [_pruned(codes, chances, np.flatnonzero(each)) for each in np.unique(proposals, axis=0)]
    best = max(keys, key=lambda key: _rows_explained(codes[:, key], chances[key]))
    return sorted(usable[best].tolist()) if _rows_explained(codes[:, best], chances[best]) else []


def nearly_shared_columns(values: pd.DataFrame) -> list[int]:
    """The positions of the numbers in which most rows come close to their nearest neighbour."""
    rows = values.iloc[np.random.default_rng(0).permutation(len(values))[:_MAX_ROWS]]
    numbers = [index for index, (_, cells) in enumerate(rows.items()) if is_number(cells)]
    numbers = [i for i in numbers if (rows.iloc[:, i].dropna() % 1 != 0).any()][:_MAX_COLUMNS]
    if len(numbers) < 3 or len(rows) < 2 * _MIN_GROUPS:
        return []
    steps = (_COARSE_STEPS * _standardised(rows.iloc[:, numbers])).round()
    is_shared = _proposals(steps, np.ones(len(numbers)))[2]
    return np.array(numbers)[is_shared].tolist() if 1 < is_shared.sum() < len(numbers) else []


def constant_columns(codes: np.ndarray, ids: np.ndarray) -> list[int]:
    """The positions of the columns that never change within a group."""
    firsts = first_rows(ids)[ids]
    return [index for index, column in enumerate(codes.T) if (column == column[firsts]).all()]


def without_placeholders(ids: np.ndarray) -> np.ndarray:
    """Dissolve a group that dwarfs the others, such as that of the ID "guest" or of gaps."""
    sizes = np.bincount(ids)
    is_huge = (sizes > max(20 * np.median(sizes), len(ids) / 10))[ids]
    return numbered(np.where(is_huge, len(ids) + np.arange(len(ids)), ids))


def linear_residuals(values: pd.DataFrame, target: np.ndarray) -> np.ndarray:
    """The residuals of a linear model of the target's ranks; NaN where the target is."""
    count = min(len(values) // 10, _MAX_INPUTS)
    inputs = _standardised(values.select_dtypes(float).iloc[:, :count])
    ranks = pd.Series(target).rank().to_numpy()
    ranks = ranks - np.nanmean(ranks)
    rows = np.flatnonzero(~np.isnan(ranks))[:: len(target) // _MAX_ROWS + 1]
    return ranks - inputs @ np.linalg.lstsq(inputs[rows], ranks[rows], rcond=None)[0]


def shared_variance(ids: np.ndarray, residuals: np.ndarray) -> float:
    """How much of the residuals the other rows of each group explain; 0 if chance may do so."""
    residuals = np.nan_to_num(residuals)
    sums, num_mates = np.bincount(ids, residuals), group_sizes(ids) - 1
    products = sums**2 - np.bincount(ids, residuals**2)
    # The variance of those products' sum, if the residuals' signs were independent.
    variance = 2 * (np.bincount(ids, residuals**2) ** 2 - np.bincount(ids, residuals**4)).sum()
    if products.sum() <= 3 * max(variance, 0) ** 0.5 or not variance:
        return 0.0
    guesses = (sums[ids] - residuals) / (num_mates + 1)
    return float((guesses @ residuals) ** 2 / (guesses @ guesses))


def has_group_effect(column: np.ndarray, residuals: np.ndarray) -> bool:
    """Whether the residuals are closer within one value of a number than across adjacent ones."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(column + residuals)))
    rows = shuffled[np.argsort(column[shuffled], kind="stable")]
    steps, is_same = np.diff(residuals[rows]) ** 2, np.diff(column[rows]) == 0
    # Compare each step within a value to the step to the next value, where the noise is similar.
    ends = np.flatnonzero(~is_same)
    inside = np.flatnonzero(is_same[: ends.max(initial=0)])
    following = ends[np.searchsorted(ends, inside)]
    is_used = following - inside <= MAX_ROWS_PER_UNNAMED
    same, adjacent = steps[inside[is_used]], steps[following[is_used]]
    if (num_values := len(np.unique(following[is_used]))) < _MIN_VALUES:
        return False
    error = same.std() * (1 / len(same) + 1 / num_values) ** 0.5
    is_clear = adjacent.mean() - same.mean() > _MIN_Z * error
    return bool(is_clear and same.mean() < _MAX_VARIANCE_RATIO * adjacent.mean())


def is_label(column: pd.Series, target: np.ndarray) -> bool:
    """Whether a column's values are mere labels: the target does not follow their order."""
    if not is_number(column):
        return True
    if (column.dropna() % 1 != 0).any():
        return False
    ranks = pd.Series(target).groupby(column.to_numpy()).mean().dropna().rank().to_numpy()
    trend = np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]
    smoothness = np.corrcoef(ranks[1:], ranks[:-1])[0, 1]
    return bool(max(abs(trend), smoothness) * len(ranks) ** 0.5 < 3)


def _repeats(ids: np.ndarray, min_groups: float) -> bool:
    is_repeated = group_sizes(without_placeholders(ids)) > 1
    return bool(ids.max() + 1 >= min_groups and is_repeated.mean() >= _MIN_SHARE)


def _chance_of_agreeing(ids: np.ndarray) -> float:
    return num_pairs(ids) / (len(ids) * (len(ids) - 1) / 2)


def _standardised(numbers: pd.DataFrame) -> np.ndarray:
    return ((numbers - numbers.mean()) / numbers.std()).fillna(0).to_numpy()


def _without_derived(values: pd.DataFrame, columns: np.ndarray) -> np.ndarray:
    """Drop columns that follow from others, such as a total: their agreement is no evidence."""
    from scipy.linalg import qr  # Slow to import.

    numbers = np.array([i for i in columns if is_number(values.iloc[:, i])], int)
    for transform in (lambda frame: frame), pd.DataFrame.rank:
        if len(numbers) > 1:
            matrix = _standardised(transform(values.iloc[:5000, numbers]))
            triangle, order = qr(matrix, mode="r", pivoting=True)
            rank = (np.abs(triangle.diagonal()) > 1e-3 * len(matrix) ** 0.5).sum()
            # With as many columns as groups, any column is a sum of the others.
            if rank + 1 < equal_rows(matrix).max():
                columns = columns[~np.isin(columns, numbers[order[rank:]])]
                numbers = numbers[order[:rank]]
    return columns


def _proposals(codes: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Masks of the columns shared by nearest neighbours, for the closest 3, 15, 50 and 100%."""
    from sklearn.neighbors import NearestNeighbors  # Slow to import.

    search = NearestNeighbors(metric="hamming", metric_params={"w": weights}, algorithm="brute")
    pairs = search.fit(codes).kneighbors(codes[:_NUM_QUERIES], 2, return_distance=False)
    agrees = codes[pairs[:, 0]] == codes[pairs[:, 1]]
    agrees = agrees[np.argsort(-(agrees @ weights), kind="stable")]
    tops = (agrees[: max(round(share * len(agrees)), 4)] for share in (0.03, 0.15, 0.5, 1))
    return [top.mean(0) >= 0.8 for top in tops]


def _pruned(codes: np.ndarray, chances: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Drop the column whose agreement is nearest to chance, until all are far from it."""
    generator = np.random.default_rng(0)
    # Hash each row as a sum over its columns, so that one subtraction leaves a column out.
    hashes = {i: generator.integers(2**56, size=codes[:, i].max() + 1)[codes[:, i]] for i in key}
    while len(key) > 1:
        total = np.sum([hashes[index] for index in key], 0)
        lifts = [_lift(numbered(total - hashes[i]), codes[:, i], chances[i]) for i in key]
        if min(lifts) >= _MIN_LIFT:
            break
        key = np.delete(key, np.argmin(lifts))
    return key


def _lift(others: np.ndarray, column: np.ndarray, chance: float) -> float:
    """The lift of `column`: how much more often than by chance it agrees, where the `others` do.

    Chance is estimated from the pairs that differ in it: from all of them, or from those with
    adjacent codes. The result is the lesser of a count by pairs, which large cells dominate, and
    a count by rows, which small cells dominate.
    """
    stride, sizes = int(column.max()) + 2, np.bincount(others)
    cells, counts = np.unique(others * stride + column, return_counts=True)
    partners, lifts = sizes[cells // stride] - 1, []
    for votes in counts, counts / np.maximum(partners, 1):
        equal = votes @ (counts - 1)
        by_chance = (votes @ partners - equal) * chance / (1 - chance)
        just_missing = (votes[1:] * counts[:-1])[np.diff(cells) == 1].sum()
        lifts.append(equal / max(by_chance, just_missing, 1))
    return float(min(lifts))


def _rows_explained(codes: np.ndarray, chances: np.ndarray) -> int:
    """How many rows share these columns with another, or 0 if they make no key."""
    ids = without_placeholders(equal_rows(codes))
    is_shared = group_sizes(ids) > 1
    is_key = (
        codes.shape[1] > 1
        and len(np.unique(ids[is_shared])) >= _MIN_GROUPS
        and is_shared.mean() >= _MIN_SHARE
        and _chance_of_agreeing(ids) >= _MIN_LIFT * chances.prod()
    )
    return int(is_shared.sum()) if is_key else 0


def _finest_first(codes: np.ndarray) -> list[int]:
    return np.argsort(-codes.max(0), kind="stable").tolist()
