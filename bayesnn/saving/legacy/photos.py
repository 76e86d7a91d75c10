"""How a run of format 1 flags unusual photos. It has no novelty score, but it holds its rows."""

import math

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.data.splits import Splits
from bayesnn.environment import seeded
from bayesnn.pipeline.run import Run
from bayesnn.sampling.calls import device_of

_FALSE_ALARMS = 0.03  # Of each of the two tests.
_MAX_KEPT, _MAX_TRIED, _ROWS_AT_ONCE, _NEIGHBOUR = 10_000, 2000, 512, 5
_DRAWS, _MIN_VALIDATION = 64, 10


class NearestPhotos:
    """A photo is unusual if it is far from the training photos, or if the draws disagree on it."""

    def __init__(self, run: Run, splits: Splits) -> None:
        train, val = splits.train[0], splits.val[0][:_MAX_TRIED]
        self._run, self._kept = run, F.normalize(train[:_MAX_KEPT].unique(dim=0))
        self._rank = min(_NEIGHBOUR, len(self._kept) - 1)
        # A training photo is its own nearest, so its next one stands in.
        self._max_distance = _upper_end(self._to_nearest(train[:_MAX_TRIED], self._rank + 1))
        has_draws = run.method.is_bayesian and len(val) >= _MIN_VALIDATION
        self._max_epistemic = _upper_end(self._epistemic(val)) if has_draws else None

    def flags(self, features: Tensor) -> Tensor:
        is_far = self.distances(features) > self._max_distance
        if self._max_epistemic is None:
            return is_far
        return is_far | (self._epistemic(features) > self._max_epistemic)

    def distances(self, features: Tensor) -> Tensor:
        """The cosine distance to the fifth nearest training photo."""
        return self._to_nearest(features, max(self._rank, 1))

    def _to_nearest(self, features: Tensor, rank: int) -> Tensor:
        chunks = F.normalize(features).split(_ROWS_AT_ONCE)
        return 1 - torch.cat([(rows @ self._kept.T).topk(rank).values[:, -1] for rows in chunks])

    def _epistemic(self, features: Tensor) -> Tensor:
        parts = []
        for (chunk,) in self._run.in_chunks(_DRAWS, features):
            with seeded(0, device_of(self._run.model)):
                parts.append(self._run.predict(chunk, _DRAWS).summary()["epistemic"])
        return torch.cat(parts).reshape(len(features), -1).sum(1)


def _upper_end(scores: Tensor) -> float:
    rank = math.ceil((1 - _FALSE_ALARMS) * (len(scores) + 1))
    return scores.kthvalue(min(rank, len(scores))).values.item()
