"""Making a prediction less certain where its input is novel."""

import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import Tensor

from bayesnn.likelihoods import Prediction

P = TypeVar("P")

# A score grows as the log of a distance, and a ReLU network's logits as the distance itself, so
# the factor is exponential. It is 1.5 at the threshold. A higher rate cost some networks over 2% of
# their validation NLL.
_RATE, _MAX_FACTOR = 0.4, 1000


def widened(prediction: P, scores: Tensor) -> P:
    """The prediction, of any family, with more epistemic uncertainty where a score is above 1."""
    if not isinstance(prediction, Prediction):  # A user's own named tuple.
        return prediction
    return prediction.widened(_factors(scores))


def widened_logits(outputs: Iterable[Tensor], scores: Tensor) -> Iterator[Tensor]:
    """Logits in chunks of (draws, examples, ...), flattened as `widened` flattens their average."""
    factors = _factors(scores)
    for chunk in outputs:
        yield chunk / factors.to(chunk.device).reshape(-1, *[1] * (chunk.ndim - 2))


def _factors(scores: Tensor) -> Tensor:
    return (_RATE * (scores - 1)).clamp(0.0, math.log(_MAX_FACTOR)).exp()
