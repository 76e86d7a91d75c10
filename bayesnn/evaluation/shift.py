"""How predictions degrade as inputs move away from the training data."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bayesnn.evaluation.classification import classification_metrics
from bayesnn.evaluation.inputs import read_classes
from bayesnn.likelihoods import ClassPrediction
from bayesnn.likelihoods.targets import IGNORE_INDEX


def shift_curve(
    predict: Callable[[Tensor], ClassPrediction | Tensor],
    inputs: Tensor,
    labels: Tensor,
    shift: Callable[[Tensor, float], Tensor],
    levels: Sequence[float],
    *,
    ignore_index: int = IGNORE_INDEX,
) -> list[dict[str, float]]:
    """Score a classifier on inputs that are shifted further and further.

    Args:
        predict: gives a `ClassPrediction`, or probabilities of shape (examples, ..., classes).
        inputs: the unshifted examples.
        labels: their classes, of shape (examples, ...), or soft labels.
        shift: called as `shift(inputs, level)`.
        levels: the strengths to try.
        ignore_index: a label that is left out of every score, the uncertainties included.

    Returns:
        For each `level`, the classification metrics and the mean uncertainties.
    """
    return [
        {"level": level} | summarize(predict(shift(inputs, level)), labels, ignore_index)
        for level in levels
    ]


def summarize(
    prediction: ClassPrediction | Tensor, labels: Tensor, ignore_index: int = IGNORE_INDEX
) -> dict[str, float]:
    """The classification metrics, and the mean of each uncertainty."""
    given = precise_probs(prediction) if isinstance(prediction, ClassPrediction) else prediction
    probs, targets, scored = read_classes(given, labels, ignore_index)
    if isinstance(prediction, ClassPrediction):
        prediction = prediction.to("cpu").take(torch.from_numpy(scored))
    else:
        prediction = ClassPrediction.from_logits([torch.from_numpy(probs).log()[None]])
    return classification_metrics(probs, targets) | {
        name: getattr(prediction, name).mean().item()
        for name in ("entropy", "aleatoric", "epistemic")
    }


def precise_probs(prediction: ClassPrediction) -> Tensor:
    """The probabilities in float64: in float32, the largest tie at 1 and the smallest underflow."""
    return prediction.log_probs.cpu().double().softmax(-1)
