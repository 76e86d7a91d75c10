"""Finding rows that repeat one another, exactly or nearly."""

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import binom

from bayesnn.groups.ids import equal_rows, first_rows, group_sizes, linked, numbered

SKETCH_WIDTH = 256
# Equal rows are copies if chance would give fewer than this many, and under this share of them.
_MAX_EXPECTED, _MAX_EXPECTED_SHARE = 0.5, 0.1
_MIN_GROUPS = 20
# Radii to try, for points at a scale of 1. Within `_ROUNDING`, rows differ only by rounding.
_RADII, _ROUNDING = np.geomspace(2e-6, 0.2, 21), 1e-3
# Near copies have few further neighbours up to this many times the radius.
_GAP = 3
_OVERSIZE_FACTOR, _MAX_OVERSIZE_SHARE = 20, 0.25
_NUM_QUERIES, _NUM_REFERENCES = 512, 200_000
_SEARCH_WIDTH, _NUM_NEIGHBOURS = 8, 8


def sketch(rows: np.ndarray) -> np.ndarray:
    """Project wide rows to `SKETCH_WIDTH` columns, roughly keeping their distances.

    Narrow rows stay as they are, and zeros that pad a row change nothing.
    """
    folded: np.ndarray = rows[:, :SKETCH_WIDTH].astype(np.float32)
    weights = np.random.default_rng(0).standard_normal(rows.shape[1:], np.float32)
    for start in range(SKETCH_WIDTH, rows.shape[1], SKETCH_WIDTH):
        part = slice(start, start + SKETCH_WIDTH)
        folded[:, : len(weights[part])] += rows[:, part] * weights[part]
    return folded


def exact_copies(columns: np.ndarray) -> np.ndarray:
    """Group equal rows, unless their values are common enough to coincide by chance."""
    ids = equal_rows(columns)
    sizes = group_sizes(ids)
    if sizes.max() == 1:
        return ids
    # Chance does not repeat every row a multiple of k times, as appending a file does.
    if np.gcd.reduce(sizes) > 1 and ids.max() + 1 >= _MIN_GROUPS:
        return ids
    expected = np.full(len(ids), float(len(ids)))
    for column in columns.T:
        expected *= group_sizes(numbered(column)) / len(ids)
    is_copy = expected < np.minimum(_MAX_EXPECTED, _MAX_EXPECTED_SHARE * (sizes - 1))
    return numbered(np.where(is_copy, ids, len(ids) + np.arange(len(ids))))


def near_copies(points: np.ndarray, num_classes: int = 1, max_radius: float = np.inf) -> np.ndarray:
    """Group points that lie far closer to each other than to any other. Their scale must be 1.

    Equal points are grouped only if they have a near copy too, since they may be equal by chance.
    """
    equal, alone = equal_rows(points), np.arange(len(points))
    distinct = points[first_rows(equal)]
    for radius in _radii_with_a_gap(distinct):
        if radius > max_radius:
            continue
        ids = _within(distinct, radius)
        # One large cluster beside lone points is the bulk of a long-tailed column, not copies.
        if (
            group_sizes(ids) > _OVERSIZE_FACTOR * np.median(np.bincount(ids))
        ).mean() > _MAX_OVERSIZE_SHARE:
            continue
        # A few tight clusters are classes or kinds of row, which new rows will fall into too.
        if radius <= _ROUNDING or ids.max() + 1 >= max(_MIN_GROUPS, 3 * num_classes):
            is_joined = (group_sizes(ids) > 1)[equal]
            return numbered(np.where(is_joined, ids[equal], len(points) + alone))
    return alone


def _radii_with_a_gap(points: np.ndarray) -> list[float]:
    """For each gap in the distances between neighbours, its least radius; the widest first.

    Points that are spread out, even along a line, have `_GAP` times as many neighbours within
    `_GAP` times the radius. Near copies have hardly any more.
    """
    from sklearn.metrics import pairwise_distances_chunked  # Slow to import.

    chosen = np.random.default_rng(0).permutation(len(points))[:_NUM_REFERENCES]
    references, limits = points[chosen].astype(float), np.outer([1, _GAP], _RADII)

    def count(distances: np.ndarray, _: int) -> np.ndarray:
        nearby = (np.sort(row[row <= limits.max()]) for row in distances)
        return np.array([np.searchsorted(row, limits, "right") - 1 for row in nearby])

    chunks = pairwise_distances_chunked(
        references[:_NUM_QUERIES], references, reduce_func=count, working_memory=64
    )
    inner, outer = np.concatenate(list(chunks)).transpose(1, 0, 2)
    tight, tried = ((inner > 0) & (4 * outer <= 5 * inner)).sum(0), (outer > 0).sum(0)
    # Both points of a pair may be queries, so the counts are halved.
    has_gap = (5 * tight >= 4 * tried) & (binom.sf(tight // 2 - 1, tried // 2, 1 / _GAP) < 1e-3)
    totals = np.where(has_gap, inner.sum(0), 0)
    return [_RADII[totals.tolist().index(total)] for total in np.unique(totals[totals > 0])[::-1]]


def _within(points: np.ndarray, radius: float) -> np.ndarray:
    """Link the points within `radius`. The k-d tree searches a projection, for speed."""
    mixing = np.random.default_rng(0).standard_normal((points.shape[1], _SEARCH_WIDTH))
    projected = points @ (mixing / _SEARCH_WIDTH**0.5)
    _, neighbours = KDTree(projected).query(
        projected, _NUM_NEIGHBOURS + 1, distance_upper_bound=_GAP * radius
    )
    pairs = []
    for column in neighbours.T:
        rows = np.flatnonzero(column < len(points))
        # The radius was judged on a sample, so others may lie a little way into the gap.
        is_near = np.linalg.norm(points[rows] - points[column[rows]], axis=1) <= 1.5 * radius
        pairs.append((rows[is_near], column[rows[is_near]]))
    return linked(len(points), *map(np.concatenate, zip(*pairs, strict=True)))
