"""Making a prediction less certain where its input is novel."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from torch import Tensor

from bayesnn.likelihoods import Prediction

P = TypeVar("P")

# A score grows as the log of a distance, and a ReLU network's logits as the distance itself, so
# the factor is exponential. It is 1.5 at one above its start. A higher rate cost some networks
# over 2% of their validation NLL.
_RATE, _MAX_FACTOR = 0.4, 1000


def widening_start(class_counts: Sequence[int], threshold: float) -> float:
    """1 for balanced classes, up to `threshold` for unbalanced ones, and `threshold` for numbers.

    On familiar examples, widening would inflate a rare class, or misstate a noise that is even.
    """
    if not class_counts:
        return threshold
    shares = [count / sum(class_counts) for count in class_counts]
    balance = math.exp(-sum(share * math.log(share) for share in shares)) / len(shares)
    return 1 + (threshold - 1) * min(max(3 * (1 - balance), 0), 1)  # All the way at 1 in 11.


def widened(prediction: P, scores: Tensor, start: Tensor | float = 1.0) -> P:
    """The prediction, of any family, with more epistemic uncertainty at scores above `start`."""
    if not isinstance(prediction, Prediction):  # A user's own named tuple.
        return prediction
    return prediction.widened(widening_factors(scores, start))


def widened_logits(
    outputs: Iterable[Tensor], scores: Tensor, start: Tensor | float = 1.0
) -> Iterator[Tensor]:
    """Logits in chunks of (draws, examples, ...), flattened as `widened` flattens their average."""
    factors = widening_factors(scores, start)
    for chunk in outputs:
        yield chunk / factors.to(chunk.device).reshape(-1, *[1] * (chunk.ndim - 2))


def widening_factors(scores: Tensor, start: Tensor | float) -> Tensor:
    return (_RATE * (scores - start)).clamp(0.0, math.log(_MAX_FACTOR)).exp()
