"""How predictions degrade as inputs move away from the training data."""

from collections.abc import Callable, Sequence

from torch import Tensor

from bayesnn.evaluation.classification import classification_metrics
from bayesnn.likelihoods import ClassPrediction


def shift_curve(
    predict: Callable[[Tensor], ClassPrediction | Tensor],
    inputs: Tensor,
    labels: Tensor,
    shift: Callable[[Tensor, float], Tensor],
    levels: Sequence[float],
) -> list[dict[str, float]]:
    """Score a classifier on inputs that are shifted further and further.

    Args:
        predict: gives a `ClassPrediction`, or probabilities of shape (examples, classes).
        inputs: the unshifted examples.
        labels: their classes, of shape (examples,).
        shift: called as `shift(inputs, level)`.
        levels: the strengths to try.

    Returns:
        For each `level`, the classification metrics and the mean uncertainties.
    """
    return [{"level": level} | summarize(predict(shift(inputs, level)), labels) for level in levels]


def summarize(prediction: ClassPrediction | Tensor, labels: Tensor) -> dict[str, float]:
    if isinstance(prediction, Tensor):
        prediction = ClassPrediction.from_logits([prediction.log().unsqueeze(0)])
    return classification_metrics(precise_probs(prediction), labels) | {
        name: getattr(prediction, name).mean().item()
        for name in ("entropy", "aleatoric", "epistemic")
    }


def precise_probs(prediction: ClassPrediction) -> Tensor:
    """The probabilities in float64: in float32, the largest tie at 1 and the smallest underflow."""
    return prediction.log_probs.cpu().double().softmax(-1)
