"""Bayesian neural networks for PyTorch, with mean-field Gaussian posteriors."""

import importlib
from typing import TYPE_CHECKING, Any

from bayesnn import _aliases
from bayesnn.convert import bayesianize, posterior_as_prior, prune, summary, to_deterministic
from bayesnn.errors import InputError, NonFiniteLossError, PosteriorWarning
from bayesnn.inference.evidence import Evidence, estimate_evidence
from bayesnn.inference.laplace.fit import fit_posterior
from bayesnn.inference.objectives import ELBOLoss, LossTerms, NLLLoss, Objective
from bayesnn.inference.predict import predict
from bayesnn.inference.predictor import Predictor
from bayesnn.layers import (
    BayesianConv1d,
    BayesianConv2d,
    BayesianConv3d,
    BayesianConvTranspose1d,
    BayesianConvTranspose2d,
    BayesianConvTranspose3d,
    BayesianLinear,
)
from bayesnn.likelihoods import (
    BernoulliLikelihood,
    BinaryPrediction,
    CategoricalLikelihood,
    ClassPrediction,
    CountPrediction,
    DistributionPrediction,
    GaussianLikelihood,
    HeteroscedasticGaussianLikelihood,
    Likelihood,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
    RegressionPrediction,
    StudentTLikelihood,
    StudentTPrediction,
    Weighted,
)
from bayesnn.optimizers import ELBOAdam, NaturalGradient
from bayesnn.pac_bayes import Certificate, PACBayesLoss, certify
from bayesnn.posteriors import (
    CenteredPrior,
    GaussianPosterior,
    GaussianPrior,
    LearnedPrior,
    Mixture,
    Posterior,
    Prior,
    RelativeStd,
    ScaleMixturePrior,
    kl_divergence,
    named_posteriors,
    register_kl,
)
from bayesnn.sampling.modes import fixed_sample, posterior_mean

if TYPE_CHECKING:
    from bayesnn.runs.export import export_onnx
    from bayesnn.runs.run import load, open_run
    from bayesnn.training import Trainer

__version__ = "0.1.0"
__all__ = [
    "BayesianConv1d",
    "BayesianConv2d",
    "BayesianConv3d",
    "BayesianConvTranspose1d",
    "BayesianConvTranspose2d",
    "BayesianConvTranspose3d",
    "BayesianLinear",
    "BernoulliLikelihood",
    "BinaryPrediction",
    "CategoricalLikelihood",
    "CenteredPrior",
    "Certificate",
    "ClassPrediction",
    "CountPrediction",
    "DistributionPrediction",
    "ELBOAdam",
    "ELBOLoss",
    "Evidence",
    "GaussianLikelihood",
    "GaussianPosterior",
    "GaussianPrior",
    "HeteroscedasticGaussianLikelihood",
    "InputError",
    "LearnedPrior",
    "Likelihood",
    "LossTerms",
    "Mixture",
    "NLLLoss",
    "NaturalGradient",
    "NegativeBinomialLikelihood",
    "NonFiniteLossError",
    "Objective",
    "PACBayesLoss",
    "PoissonLikelihood",
    "Posterior",
    "PosteriorWarning",
    "Predictor",
    "Prior",
    "RegressionPrediction",
    "RelativeStd",
    "ScaleMixturePrior",
    "StudentTLikelihood",
    "StudentTPrediction",
    "Trainer",
    "Weighted",
    "bayesianize",
    "certify",
    "estimate_evidence",
    "export_onnx",
    "fit_posterior",
    "fixed_sample",
    "kl_divergence",
    "load",
    "named_posteriors",
    "open_run",
    "posterior_as_prior",
    "posterior_mean",
    "predict",
    "prune",
    "register_kl",
    "summary",
    "to_deterministic",
]

# These need more than torch, so they are imported when first used.
_LAZY = {
    "Trainer": "training",
    "load": "runs.run",
    "open_run": "runs.run",
    "export_onnx": "runs.export",
}

_aliases.install()


def __getattr__(name: str) -> Any:
    if name in _aliases.MOVED:
        return importlib.import_module(f"bayesnn.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'bayesnn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bayesnn.{_LAZY[name]}"), name)
