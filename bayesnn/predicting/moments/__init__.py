"""Prediction in one pass, which carries a mean and a variance through the user's own `forward`."""

from bayesnn.predicting.moments import rules  # noqa: F401
from bayesnn.predicting.moments.dispatch import NoRuleError, mean_of
from bayesnn.predicting.moments.noise import samples_by_moments
from bayesnn.predicting.moments.outputs import moment_outputs

__all__ = ["NoRuleError", "mean_of", "moment_outputs", "samples_by_moments"]
