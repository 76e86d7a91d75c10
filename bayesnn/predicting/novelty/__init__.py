"""How far an input lies from the training data, judged by what the network's layers see."""

from bayesnn.predicting.novelty.photos import FALSE_ALARMS, ClassGaussians, UnusualPhotos
from bayesnn.predicting.novelty.score import Novelty
from bayesnn.predicting.novelty.widening import widened, widened_logits

__all__ = [
    "FALSE_ALARMS",
    "ClassGaussians",
    "Novelty",
    "UnusualPhotos",
    "widened",
    "widened_logits",
]
