"""How far an input lies from the training data, judged by what the network's layers see."""

from bayesnn.predicting.novelty.score import THRESHOLD, Novelty
from bayesnn.predicting.novelty.widening import widened, widened_logits

__all__ = ["THRESHOLD", "Novelty", "widened", "widened_logits"]
