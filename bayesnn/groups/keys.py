"""Finding the columns that tell which customer, patient or specimen a row is about."""

import re

import numpy as np
import pandas as pd

from bayesnn.groups.ids import equal_rows, first_rows, group_sizes, num_pairs, numbered

# Numbers agree if they round to one multiple of their std over this.
STEPS_PER_STD, _COARSE_STEPS = 2**14, 4
_MOST_ROWS, _MOST_COLUMNS, _NUM_QUERIES = 50_000, 48, 200
_FEWEST_GROUPS, _FEWEST_UNNAMED = 8, 20
# Rows that agree in the rest of a key agree in its last column this many times as often as chance.
_LEAST_LIFT = 10
MOST_ROWS_PER_UNNAMED, _MOST_COMMON = 30, 0.25
# Groups that hold a smaller share of the rows move a coverage by too little to matter.
_LEAST_SHARE = 0.05
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z]I[dD]$|(?i:^(customer|client|user|patient"
    r"|subject|participant|person|member|student|employee|household|account|device|session)"
    r"[\W_]?(id|no|nr|num|number|name|code|key)?$)"
)


def value_codes(values: pd.DataFrame) -> np.ndarray:
    """For each column, one whole number for the cells that agree, rising with their value."""
    codes = np.empty(values.shape, np.int32, order="F")
    for index, (_, column) in enumerate(values.items()):
        if is_number(column) and not (column.dropna() % 1 == 0).all():
            column = (column * (STEPS_PER_STD / spread(column))).round()
        codes[:, index] = pd.factorize(column, sort=True, use_na_sentinel=False)[0]
    return codes


def spread(column: pd.Series) -> float:
    """A std that a few wild values do not inflate, and that is never 0."""
    stds = column.clip(*column.quantile([0.01, 0.99])).std(ddof=0), column.std(ddof=0), 1.0
    return next(std for std in stds if std > 0)


def named_ids(values: pd.DataFrame, codes: np.ndarray) -> list[int]:
    """The positions of the columns that are named as an ID and repeat, the finest first."""
    return [
        index
        for index in _finest_first(codes)
        if _ID_NAME.search(str(values.columns[index])) and _repeats(codes[:, index], _FEWEST_GROUPS)
    ]


def unnamed_ids(values: pd.DataFrame, codes: np.ndarray) -> list[int]:
    """The same for any column that has only a few rows for each value."""
    fewest = max(_FEWEST_UNNAMED, len(codes) / MOST_ROWS_PER_UNNAMED)
    most_rows = min(MOST_ROWS_PER_UNNAMED, len(codes) / 10)

    def has_common_values(index: int) -> bool:
        """As a town or a brand has, beside its many rare ones."""
        is_common = (group_sizes(codes[:, index]) > most_rows) & values.iloc[:, index].notna()
        return not is_number(values.iloc[:, index]) and is_common.mean() > _MOST_COMMON

    repeating = (index for index in _finest_first(codes) if _repeats(codes[:, index], fewest))
    return [index for index in repeating if not has_common_values(index)]


def shared_columns(values: pd.DataFrame, codes: np.ndarray) -> list[int]:
    """The positions of columns in which rows agree all at once, far more often than by chance.

    Nearest neighbours propose them. They are a key if rows that agree in all but one agree exactly
    in that one too, as in a customer's traits. Columns that are merely correlated only come close.
    """
    rows = np.random.default_rng(0).permutation(len(codes))[:_MOST_ROWS]
    if len(rows) < 2 * _FEWEST_GROUPS:
        return []
    codes = codes[rows]
    chances = np.array([_chance_of_agreeing(column) for column in codes.T])
    varying = [i for i in np.argsort(chances, kind="stable") if 0 < chances[i] < 1]
    # A column that hardly repeats is no trait, and must not crowd out those that are.
    varying.sort(key=lambda index: not _repeats(codes[:, index], 2))
    usable = _without_derived(values.iloc[rows], np.array(varying[:_MOST_COLUMNS], int))
    if len(usable) < 2:
        return []
    codes, chances = codes[:, usable], chances[usable]
    # By surprise, a few rare values stand out; by count, many common ones.
    proposals = _proposals(codes, -np.log(chances)) + _proposals(codes, np.ones(len(chances)))
    keys = [_pruned(codes, chances, np.flatnonzero(each)) for each in np.unique(proposals, axis=0)]
    best = max(keys, key=lambda key: _rows_explained(codes[:, key], chances[key]))
    return sorted(usable[best].tolist()) if _rows_explained(codes[:, best], chances[best]) else []


def nearly_shared_columns(values: pd.DataFrame) -> list[int]:
    """The positions of the numbers in which most rows come close to their nearest neighbour."""
    rows = values.iloc[np.random.default_rng(0).permutation(len(values))[:_MOST_ROWS]]
    numbers = [index for index, (_, cells) in enumerate(rows.items()) if is_number(cells)]
    numbers = [i for i in numbers if (rows.iloc[:, i].dropna() % 1 != 0).any()][:_MOST_COLUMNS]
    if len(numbers) < 3 or len(rows) < 2 * _FEWEST_GROUPS:
        return []
    steps = (_COARSE_STEPS * standardised(rows.iloc[:, numbers])).round()
    is_shared = _proposals(steps, np.ones(len(numbers)))[2]
    return np.array(numbers)[is_shared].tolist() if 1 < is_shared.sum() < len(numbers) else []


def constant_columns(codes: np.ndarray, ids: np.ndarray) -> list[int]:
    """The positions of the columns that never change within a group."""
    firsts = first_rows(ids)[ids]
    return [index for index, column in enumerate(codes.T) if (column == column[firsts]).all()]


def without_placeholders(ids: np.ndarray) -> np.ndarray:
    """Split up a group that dwarfs the others, as the ID "guest" or a row of gaps makes."""
    sizes = np.bincount(ids)
    is_huge = (sizes > max(20 * np.median(sizes), len(ids) / 10))[ids]
    return numbered(np.where(is_huge, len(ids) + np.arange(len(ids)), ids))


def is_number(column: pd.Series) -> bool:
    return pd.api.types.is_float_dtype(column)


def _repeats(ids: np.ndarray, fewest_groups: float) -> bool:
    is_repeated = group_sizes(without_placeholders(ids)) > 1
    return bool(ids.max() + 1 >= fewest_groups and is_repeated.mean() >= _LEAST_SHARE)


def _chance_of_agreeing(ids: np.ndarray) -> float:
    return num_pairs(ids) / (len(ids) * (len(ids) - 1) / 2)


def standardised(numbers: pd.DataFrame) -> np.ndarray:
    return ((numbers - numbers.mean()) / numbers.std()).fillna(0).to_numpy()


def _without_derived(values: pd.DataFrame, columns: np.ndarray) -> np.ndarray:
    """A total, or a number in another unit, agrees whenever its sources do, and adds nothing."""
    from scipy.linalg import qr

    numbers = np.array([i for i in columns if is_number(values.iloc[:, i])], int)
    for transform in (lambda frame: frame), pd.DataFrame.rank:
        if len(numbers) > 1:
            matrix = standardised(transform(values.iloc[:5000, numbers]))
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
    # A sum of random numbers stands for the row, and one subtraction leaves a column out.
    hashes = {i: generator.integers(2**56, size=codes[:, i].max() + 1)[codes[:, i]] for i in key}
    while len(key) > 1:
        total = np.sum([hashes[index] for index in key], 0)
        lifts = [_lift(numbered(total - hashes[i]), codes[:, i], chances[i]) for i in key]
        if min(lifts) >= _LEAST_LIFT:
            break
        key = np.delete(key, np.argmin(lifts))
    return key


def _lift(others: np.ndarray, column: np.ndarray, chance: float) -> float:
    """Among pairs that agree in the `others`, those that agree in `column`, over those expected.

    The pairs that differ in it set that expectation: all of them, or those that just miss. It is
    the lesser of a count by pairs, which large cells sway, and one by rows, which small ones do.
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
        and len(np.unique(ids[is_shared])) >= _FEWEST_GROUPS
        and is_shared.mean() >= _LEAST_SHARE
        and _chance_of_agreeing(ids) >= _LEAST_LIFT * chances.prod()
    )
    return int(is_shared.sum()) if is_key else 0


def _finest_first(codes: np.ndarray) -> list[int]:
    return np.argsort(-codes.max(0), kind="stable").tolist()
