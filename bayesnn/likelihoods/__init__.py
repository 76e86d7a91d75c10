"""Each likelihood, and the prediction that it gives."""

from bayesnn.likelihoods.base import Likelihood, require_likelihood
from bayesnn.likelihoods.bernoulli import BernoulliLikelihood, BinaryPrediction
from bayesnn.likelihoods.categorical import CategoricalLikelihood, ClassPrediction
from bayesnn.likelihoods.gaussian import (
    GaussianLikelihood,
    HeteroscedasticGaussianLikelihood,
    RegressionPrediction,
)

Prediction = ClassPrediction | BinaryPrediction | RegressionPrediction

__all__ = [
    "BernoulliLikelihood",
    "BinaryPrediction",
    "CategoricalLikelihood",
    "ClassPrediction",
    "GaussianLikelihood",
    "HeteroscedasticGaussianLikelihood",
    "Likelihood",
    "Prediction",
    "RegressionPrediction",
    "require_likelihood",
]
