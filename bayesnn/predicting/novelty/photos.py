"""Telling which photos are unlike those that a head was trained on, without keeping any."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

# Each of the two tests flags this share of familiar photos.
FALSE_ALARMS = 0.03
_MAX_FITTED, _MAX_TRIED, _ROWS_AT_ONCE, _MIN_VALIDATION = 10_000, 2000, 2048, 10
# Whatever is stored is an average over this many photos, so that none can be read back.
_MIN_AVERAGED = 5
_MAX_AXES, _NUM_FOLDS = 256, 5


class ClassGaussians(NamedTuple):
    """A Gaussian around each class's mean, with one covariance: a few axes, and the rest alike.

    Attributes:
        axes: the principal axes, as columns, each scaled by how much less it counts than the rest.
    """

    centres: Tensor
    axes: Tensor
    variance: Tensor

    @classmethod
    def of(cls, features: Tensor, labels: Tensor) -> "ClassGaussians":
        directions = F.normalize(features.double())
        members = F.one_hot(labels).double()
        members = members[:, members.sum(0) >= _MIN_AVERAGED]
        members = members if members.shape[1] else torch.ones(len(labels), 1).double()
        centres = members.T @ directions / members.sum(0)[:, None]
        offsets = directions - centres[torch.cdist(directions, centres).argmin(1)]
        _, singular, axes = torch.linalg.svd(offsets, full_matrices=False)
        variances, width = singular.square() / len(offsets), directions.shape[1]
        rank = min(_MAX_AXES, len(offsets) // (2 * _MIN_AVERAGED), width // 2)
        rest = (variances[rank:].sum() / (width - rank)).clamp_min(1e-9)
        shares = (1 - rest / variances[:rank]).clamp_min(0).sqrt()
        return cls(centres.float(), (axes[:rank].T * shares).float(), rest.float())

    def distances(self, features: Tensor) -> Tensor:
        """The squared Mahalanobis distance to the nearest class."""
        centres, axes = self.centres.double(), self.axes.double()

        def nearest(rows: Tensor) -> Tensor:
            plain, along = torch.cdist(rows, centres), torch.cdist(rows @ axes, centres @ axes)
            return (plain.square() - along.square()).amin(1) / self.variance

        chunks = features.split(_ROWS_AT_ONCE)
        return torch.cat([nearest(F.normalize(chunk.double())) for chunk in chunks])


class UnusualPhotos(NamedTuple):
    """A photo is unusual if it is far from the training photos, or if the draws disagree on it."""

    centres: Tensor
    axes: Tensor
    variance: Tensor
    max_distance: Tensor
    max_epistemic: Tensor

    @classmethod
    def of(
        cls, train: Tensor, labels: Tensor, val: Tensor, epistemic: Callable[[Tensor], Tensor]
    ) -> "UnusualPhotos":
        """No photo may have a copy among the others, which come in a random order."""
        train, labels, val = train[:_MAX_FITTED], labels[:_MAX_FITTED], val[:_MAX_TRIED]
        # A photo lies closer to a fit that it took part in, so each is judged by the others.
        folds = torch.arange(len(train)) % _NUM_FOLDS
        distances = [
            ClassGaussians.of(train[folds != fold], labels[folds != fold]).distances(
                train[folds == fold]
            )
            for fold in (folds.unique() if len(train) > 1 else [])
        ]
        limits = [
            _upper_end(torch.cat(distances)) if distances else torch.tensor(math.inf),
            _upper_end(epistemic(val)) if len(val) >= _MIN_VALIDATION else torch.tensor(math.inf),
        ]
        return cls(*ClassGaussians.of(train, labels), limits[0], limits[1])

    def distances(self, features: Tensor) -> Tensor:
        return ClassGaussians(self.centres, self.axes, self.variance).distances(features)

    def flags(self, features: Tensor, epistemic: Tensor) -> Tensor:
        return (self.distances(features) > self.max_distance) | (epistemic > self.max_epistemic)


def _upper_end(scores: Tensor) -> Tensor:
    """What a further score exceeds with a chance of `FALSE_ALARMS`, or else the largest."""
    rank = math.ceil((1 - FALSE_ALARMS) * (len(scores) + 1))
    return scores.kthvalue(min(rank, len(scores))).values
