"""Bayesian neural networks for PyTorch, with mean-field Gaussian posteriors."""

from typing import TYPE_CHECKING

from bayesnn._lazy import exports
from bayesnn.saving.legacy import modules as _old_modules

__version__ = "0.1.0"

_EXPORTS = {
    "convert": ["bayesianize", "posterior_as_prior", "prune", "summary", "to_deterministic"],
    "elbo": ["ELBOLoss", "LossTerms", "NLLLoss", "Objective"],
    "errors": ["ConvergenceWarning", "InputError", "NonFiniteLossError", "PosteriorWarning"],
    "laplace.fit": ["fit_posterior"],
    "layers": [
        "BayesianConv1d",
        "BayesianConv2d",
        "BayesianConv3d",
        "BayesianConvTranspose1d",
        "BayesianConvTranspose2d",
        "BayesianConvTranspose3d",
        "BayesianLinear",
    ],
    "likelihoods": [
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
        "NegativeBinomialLikelihood",
        "PoissonLikelihood",
        "RegressionPrediction",
        "StudentTLikelihood",
        "StudentTPrediction",
        "Weighted",
        "ZeroInflatedLikelihood",
    ],
    "optimizers": ["ELBOAdam", "NaturalGradient"],
    "pac_bayes": ["Certificate", "PACBayesLoss", "certify"],
    "posteriors": [
        "CenteredPrior",
        "GaussianPosterior",
        "GaussianPrior",
        "LearnedPrior",
        "Mixture",
        "Posterior",
        "Prior",
        "RelativeStd",
        "ScaleMixturePrior",
        "kl_divergence",
        "named_posteriors",
        "register_kl",
    ],
    "predicting.calibrate": ["calibrate"],
    "predicting.predict": ["predict"],
    "predicting.predictor": ["Predictor"],
    "runs.export": ["export_onnx"],
    "loading": ["load"],
    "runs.storage": ["open_run"],
    "saving.folder": ["save"],
    "sampling.modes": ["fixed_sample", "posterior_mean"],
    "predicting.evidence": ["Evidence", "estimate_evidence"],
    "training.fit": ["fit"],
    "training.trainer": ["Trainer"],
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)
__getattr__ = exports(__name__, _EXPORTS)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_old_modules.register()

if TYPE_CHECKING:
    from bayesnn.convert import bayesianize, posterior_as_prior, prune, summary, to_deterministic
    from bayesnn.elbo import ELBOLoss, LossTerms, NLLLoss, Objective
    from bayesnn.errors import ConvergenceWarning, InputError, NonFiniteLossError, PosteriorWarning
    from bayesnn.laplace.fit import fit_posterior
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
        AmountPrediction,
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
        ZeroInflatedLikelihood,
    )
    from bayesnn.loading import load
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
    from bayesnn.predicting.calibrate import calibrate
    from bayesnn.predicting.evidence import Evidence, estimate_evidence
    from bayesnn.predicting.predict import predict
    from bayesnn.predicting.predictor import Predictor
    from bayesnn.runs.export import export_onnx
    from bayesnn.runs.storage import open_run
    from bayesnn.sampling.modes import fixed_sample, posterior_mean
    from bayesnn.saving.folder import save
    from bayesnn.training.fit import fit
    from bayesnn.training.trainer import Trainer
