"""One layer's training features as a few Gaussians, which share a covariance of low rank."""

from typing import NamedTuple

import torch
from torch import Tensor

# Whatever is stored is an average over this many different rows, so that none can be read back.
MIN_AVERAGED = 5
# A row that has a larger share than this in the axes' variance would show in them.
_MAX_LEVERAGE = 0.5
# A row is wild if it is this many times as far from the median as nine in ten are.
_WILD = 5
# The first is added to each feature's variance, as a share of a typical feature's. The second is
# added in every direction, as a share of the mean variance.
_FLOOR, _RIDGE = 0.1, 0.003
_LLOYD_STEPS, _POWER_STEPS, _SPARE_AXES = 5, 2, 16


class Sizes(NamedTuple):
    """How many axes and clusters to fit. Classes may raise the clusters to `max_classes`."""

    rank: int
    clusters: int
    max_classes: int

    @classmethod
    def of(cls, num_rows: int, width: int) -> "Sizes":
        """They grow with the rows, and stay a small share of the cost of a layer this wide."""
        rank = min(max(width // 16, 32), 128, num_rows // 10)
        return cls(rank, min(max(num_rows // 20, 1), 32), max(width // 2, 32))


class Clusters(NamedTuple):
    """With z = x − centre, the squared Mahalanobis distance to the nearest cluster is

        weights · z²  −  |z @ axes|²  +  min(z @ slopes + intercepts)

    It is over the width, so it is about 1. The first term alone is the distance from the centre.
    """

    centre: Tensor
    weights: Tensor
    axes: Tensor
    slopes: Tensor
    intercepts: Tensor

    @classmethod
    def of(cls, rows: Tensor, labels: Tensor | None, sizes: Sizes) -> "Clusters":
        """Any labels give the clusters' start."""
        kept = _ordinary(rows)
        for _ in range(3):
            of_kept = None if labels is None else labels[kept]
            clusters, leverages = _fitted(rows[kept], of_kept, sizes)
            if (is_hidden := leverages <= _MAX_LEVERAGE).all() or is_hidden.sum() < MIN_AVERAGED:
                break
            kept = kept[is_hidden]
        return clusters


def _spread_out(rows: Tensor, count: int) -> Tensor:
    """Up to `count` of the rows, from all over, as they may be sorted."""
    return rows[:: max(len(rows) // count, 1)][:count] if count > 0 else rows[:0]


def _ordinary(rows: Tensor) -> Tensor:
    """The indices of the rows that are not wild, and are no copy of an earlier one."""
    offsets = rows - _spread_out(rows, 255).median(0).values
    sizes = torch.linalg.vector_norm(offsets, dim=1)
    # Copies have the same size and the same projection, up to rounding.
    keys = offsets @ torch.linspace(1, 2, rows.shape[1]).to(rows).sqrt() + sizes
    order = keys.argsort(stable=True)
    gaps = keys[order].diff().maximum(sizes[order].diff().abs())
    is_new = torch.ones_like(keys, dtype=torch.bool)
    is_new[1:] = gaps > 1e-6 * sizes[order[1:]]
    distinct = order[is_new].sort().values
    usual = sizes[distinct].quantile(0.9, interpolation="lower")
    return distinct[sizes[distinct] <= _WILD * usual] if usual > 0 else distinct


def _fitted(rows: Tensor, labels: Tensor | None, sizes: Sizes) -> tuple[Clusters, Tensor]:
    """The clusters, and each row's leverage on their axes. It overwrites the rows."""
    (count, width), centre = rows.shape, rows.mean(0)
    z = rows.sub_(centre)
    variances = z.square().mean(0)
    varying = variances[variances > 1e-8 * variances.mean()]
    scales = (variances + (_FLOOR * varying.median() if len(varying) else 1)).rsqrt()
    z *= scales
    means, members = _k_means(z, labels, sizes)
    residuals = z.sub_(means[members])
    along, axes = _principal_axes(residuals, min(sizes.rank, width - 1, count // MIN_AVERAGED))
    ridge = _RIDGE * (variances * scales.square()).mean().clamp_min(0.1)
    # All other directions share one variance, as in probabilistic PCA.
    left = (residuals.square().sum() / count - along.sum()).clamp_min(0)
    rest, along = left / (width - len(along)) + ridge, along + ridge
    leverages = (residuals @ axes).square() @ along.reciprocal() / count
    unit = (rest * width).rsqrt()
    axes = axes * (1 - rest / along).clamp_min(0).sqrt()
    pulled = unit * (means - means @ axes @ axes.T)
    scales = (scales * unit)[:, None]
    parts = scales[:, 0].square(), scales * axes, -2 * scales * pulled.T
    return Clusters(centre, *parts, unit * (means * pulled).sum(1)), leverages


def _k_means(rows: Tensor, labels: Tensor | None, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """The clusters' means, and each row's cluster."""
    means = rows[:0]
    if labels is not None:
        means = _means(rows, labels.unique(return_inverse=True)[1])[: sizes.max_classes]
    means = torch.cat([means, _spread_out(rows, sizes.clusters - len(means))])
    for _ in range(_LLOYD_STEPS):
        means = _means(rows, _nearest(rows, means))
    return means, _nearest(rows, means)


def _nearest(rows: Tensor, means: Tensor) -> Tensor:
    return torch.addmm(means.square().sum(1), rows, means.T, alpha=-2).argmin(1)


def _means(rows: Tensor, groups: Tensor) -> Tensor:
    """Of the groups that are large enough, largest first; or else of all the rows."""
    counts = groups.bincount()
    sums = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, groups, rows)
    kept = counts.argsort(descending=True, stable=True)[: int((counts >= MIN_AVERAGED).sum())]
    return sums[kept] / counts[kept, None] if len(kept) else rows.mean(0, keepdim=True)


def _principal_axes(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The largest variances about zero, and their axes as columns (Halko et al. 2011)."""
    if rows.shape[1] <= 2 * (rank + _SPARE_AXES):
        basis = torch.eye(rows.shape[1], dtype=rows.dtype)
    else:
        basis = _spread_out(rows, rank + _SPARE_AXES).T
        for _ in range(_POWER_STEPS):
            basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    projected = rows @ basis
    variances, axes = torch.linalg.eigh((projected.T @ projected / len(rows)).double())
    return variances.flip(0)[:rank].clamp_min(0).float(), basis @ axes.flip(1)[:, :rank].float()
