"""Each likelihood, and the prediction that it gives."""

from bayesnn.likelihoods.amounts import AmountPrediction, ZeroInflatedLikelihood
from bayesnn.likelihoods.base import Likelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.classes import (
    BernoulliLikelihood,
    BinaryPrediction,
    CategoricalLikelihood,
    ClassPrediction,
)
from bayesnn.likelihoods.counts import (
    CountPrediction,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
)
from bayesnn.likelihoods.gaussian import (
    GaussianLikelihood,
    HeteroscedasticGaussianLikelihood,
    PositivePrediction,
    RegressionPrediction,
)
from bayesnn.likelihoods.prediction import DistributionPrediction, NumericPrediction, Prediction
from bayesnn.likelihoods.student import StudentTLikelihood, StudentTPrediction
from bayesnn.likelihoods.targets import Weighted

__all__ = [
    "AmountPrediction",
    "BernoulliLikelihood",
    "BinaryPrediction",
    "CategoricalLikelihood",
    "ClassPrediction",
    "CountPrediction",
    "DistributionPrediction",
    "GaussianLikelihood",
    "HeteroscedasticGaussianLikelihood",
    "Likelihood",
    "LikelihoodLike",
    "NegativeBinomialLikelihood",
    "NumericPrediction",
    "PoissonLikelihood",
    "PositivePrediction",
    "Prediction",
    "RegressionPrediction",
    "StudentTLikelihood",
    "StudentTPrediction",
    "Weighted",
    "ZeroInflatedLikelihood",
    "as_likelihood",
]
