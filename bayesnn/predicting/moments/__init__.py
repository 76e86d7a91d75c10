"""Prediction in one pass, which carries a mean and a variance through the user's own `forward`.

1. `propagate` gives each layer a `RandomTensor` for its weights, and calls the model.
2. `dispatch` looks up each operation on one in `rules/`, and refuses those that it does not find.
3. A rule gives its result's `Moments`, and records where their noise came from.
4. `sources` sweeps back over that record for the outputs' covariance, and `outputs` samples them.
"""

from bayesnn.predicting.moments import rules  # noqa: F401
from bayesnn.predicting.moments.dispatch import mean_of
from bayesnn.predicting.moments.noise import NUM_SAMPLES, samples_by_moments
from bayesnn.predicting.moments.propagate import moment_outputs
from bayesnn.predicting.moments.values import NoRuleError

__all__ = ["NUM_SAMPLES", "NoRuleError", "mean_of", "moment_outputs", "samples_by_moments"]
