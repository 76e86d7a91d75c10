"""Telling which photos are unlike those that a head was trained on."""

import math

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.pipeline.fitted import FittedModel
from bayesnn.pipeline.splits import Splits
from bayesnn.sampling.calls import device_of
from bayesnn.training.environment import seeded

# Each of the two tests flags this share of familiar photos.
FALSE_ALARMS = 0.03
_MOST_KEPT, _MOST_TRIED, _ROWS_AT_ONCE, _NEIGHBOUR = 10_000, 2000, 512, 5
_DRAWS, _FEWEST_VALIDATION = 64, 10


class UnusualPhotos:
    """A photo is unusual if it is far from the training photos, or if the draws disagree on it."""

    def __init__(self, fitted: FittedModel, splits: Splits) -> None:
        self.fitted, self.neighbours, self._most_doubt = fitted, Neighbours(splits.train[0]), None
        val = splits.val[0][:_MOST_TRIED]
        if fitted.method.is_bayesian and len(val) >= _FEWEST_VALIDATION:
            self._most_doubt = _upper_end(self._doubt(val))

    def flags(self, features: Tensor) -> Tensor:
        is_far = self.neighbours.distances(features) > self.neighbours.threshold
        if self._most_doubt is None:
            return is_far
        return is_far | (self._doubt(features) > self._most_doubt)

    def _doubt(self, features: Tensor) -> Tensor:
        parts = []
        for (chunk,) in self.fitted.in_chunks(_DRAWS, features):
            with seeded(0, device_of(self.fitted.members[0])):
                parts.append(self.fitted.predict(chunk, _DRAWS).epistemic)
        return torch.cat(parts).reshape(len(features), -1).sum(1)


class Neighbours:
    """`train` is in random order, so its first rows are a sample of it."""

    def __init__(self, train: Tensor) -> None:
        self._kept = F.normalize(train[:_MOST_KEPT].unique(dim=0))
        self._rank = min(_NEIGHBOUR, len(self._kept) - 1)
        # A training photo is its own nearest, so its next one stands in.
        self.threshold = _upper_end(self._to_nearest(train[:_MOST_TRIED], self._rank + 1))

    def distances(self, features: Tensor) -> Tensor:
        """The cosine distance to the fifth nearest training photo."""
        return self._to_nearest(features, max(self._rank, 1))

    def _to_nearest(self, features: Tensor, rank: int) -> Tensor:
        chunks = F.normalize(features).split(_ROWS_AT_ONCE)
        return 1 - torch.cat([(own @ self._kept.T).topk(rank).values[:, -1] for own in chunks])


def _upper_end(scores: Tensor) -> float:
    """What a further score exceeds with a chance of `FALSE_ALARMS`, or else the largest."""
    rank = math.ceil((1 - FALSE_ALARMS) * (len(scores) + 1))
    return scores.kthvalue(min(rank, len(scores))).values.item()
