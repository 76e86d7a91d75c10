"""Making a prediction less certain where its input is novel."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import Tensor

from bayesnn.likelihoods import Prediction

P = TypeVar("P")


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
    return scores.clamp_min(1).sqrt()
