from bayesnn.likelihoods.base import FunctionLikelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.prediction import DistributionPrediction

__all__ = ["DistributionPrediction", "FunctionLikelihood", "LikelihoodLike", "as_likelihood"]
