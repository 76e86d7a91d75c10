from bayesnn.likelihoods.targets import (
    Target,
    Weighted,
    aligned_weight,
    has_class_weights,
    values_of,
)

__all__ = ["Target", "Weighted", "aligned_weight", "has_class_weights", "values_of"]
