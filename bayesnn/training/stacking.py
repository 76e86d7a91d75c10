from bayesnn.posteriors import Mixture
from bayesnn.training import stack

_MAX_STACKED_WEIGHTS = stack.MAX_BATCHED_WEIGHTS


def can_stack(mixture: Mixture) -> bool:
    size = sum(p.numel() for p in mixture[0].parameters()) // 2
    return size <= _MAX_STACKED_WEIGHTS and stack.can_batch(mixture.components)
