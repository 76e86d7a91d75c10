"""Telling which photos are unlike those trained on, by how far their features are from those."""

import math

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

FALSE_ALARMS = 0.05
_MOST_KEPT, _MOST_TRIED, _ROWS_AT_ONCE, _NEIGHBOUR = 10_000, 2000, 512, 5


class Neighbours:
    """`train` is in random order, so its first rows are a sample of it."""

    def __init__(self, train: Tensor) -> None:
        self._kept = F.normalize(train[:_MOST_KEPT].unique(dim=0))
        self._rank = min(_NEIGHBOUR, len(self._kept) - 1)
        # A training photo is its own nearest, so its next one stands in.
        own = self._to_nearest(train[:_MOST_TRIED], self._rank + 1).sort().values
        self.threshold = own[math.ceil((1 - FALSE_ALARMS) * len(own)) - 1].item()

    def distances(self, features: Tensor) -> Tensor:
        """The cosine distance to the fifth nearest training photo."""
        return self._to_nearest(features, max(self._rank, 1))

    def are_unusual(self, features: Tensor) -> Tensor:
        return self.distances(features) > self.threshold

    def _to_nearest(self, features: Tensor, rank: int) -> Tensor:
        chunks = F.normalize(features).split(_ROWS_AT_ONCE)
        return 1 - torch.cat([(own @ self._kept.T).topk(rank).values[:, -1] for own in chunks])
