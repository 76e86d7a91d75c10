"""Where the classes and functions that old pickles name now live.

A pickle imports a module and takes a name from it. A module that is gone is stood in for in
`sys.modules`, under its old name within this package, so no import hook is needed. A module that
has only lost names sets its `__getattr__` to `names_of(__name__)`.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

_OBJECTIVES = {"elbo": "ELBOLoss LossTerms NLLLoss Objective"}
_PREDICTOR = {"predicting.predictor": "Predictor"}
_EVIDENCE = {"predicting.evidence": "Evidence"}
_COLUMNS = {"data.tables.columns": "CategoryColumn DateColumn NumericColumn Seen"}
_CLASSES = "BernoulliLikelihood BinaryPrediction CategoricalLikelihood ClassPrediction"
_MEMBERS = {
    "pipeline.stages": "FixedLength PrincipalAxes Standardize",
    "pipeline.methods": "MonteCarloDropout",
    "saving.legacy.runs": "Member Temperature",
}
_RUNS = {
    "pipeline.run": "Run RunInfo FittedModel=Run",
    "predicting.predictor": "Ensemble",
    "saving.legacy.runs": "FitInfo",
}
# For each old module, the new modules and their names. "Old=New" is a name that changed.
GONE: dict[str, dict[str, str]] = {
    "convert.hub_methods": {
        "huggingface.patches": "_Replacement _at_means _one_draw _resizing _saving _tying "
        "_unloading _watch_for_kl"
    },
    "convert.one_draw": {"sampling.one_draw": "OneDrawPerCall"},
    "data.backbones": {"data.images.backbones": "Backbone"},
    "data.features": _COLUMNS,
    "data.frames": {"saving.legacy.data": "FrameForm"},
    "data.scale": {"data.images.pixels": "PixelScale"},
    "evidence": _EVIDENCE,
    "holds": {"posteriors.slot": "Hold HoldSlot"},
    "inference": {},
    "inference.evidence": _EVIDENCE,
    "inference.objectives": _OBJECTIVES,
    "inference.predictor": _PREDICTOR,
    "likelihoods.bernoulli": {"likelihoods.classes": _CLASSES},
    "likelihoods.categorical": {"likelihoods.classes": _CLASSES},
    "likelihoods.function": {
        "likelihoods.base": "FunctionLikelihood",
        "likelihoods.prediction": "DistributionPrediction",
    },
    "likelihoods.lognormal": {
        "likelihoods.gaussian": "PositivePrediction",
        "saving.legacy.runs": "OnLogScale",
    },
    "likelihoods.weights": {"likelihoods.targets": "Weighted"},
    "pipeline.fitted": _RUNS,
    "pipeline.likelihoods": {
        "pipeline.outputs": "InputScaleStudentT",
        "saving.legacy.runs": "OfCounts",
    },
    "pipeline.models": _MEMBERS,
    "pipeline.table": {},
    "pipeline.table.network": {"pipeline.table_network": "Bins TableDesign TableNetwork"},
    "pipeline.table.noise": {"saving.legacy.runs": "NoiseShape"},
    "posterior": {"posteriors.gaussian": "GaussianPosterior RelativeStd"},
    "prediction": {},
    "prediction.predictor": _PREDICTOR,
    "predictive": {"likelihoods": "BinaryPrediction ClassPrediction RegressionPrediction"},
    "priors": {
        "posteriors.priors": "CenteredPrior DistributionPrior GaussianPrior LearnedPrior Prior "
        "ScaleMixturePrior"
    },
    "recipes": {},
    "recipes.config": {"pipeline.config": "RunConfig"},
    "recipes.models": _MEMBERS,
    "recipes.run": _RUNS,
    "runs.run": _RUNS,
    "sampling.holds": {"posteriors.slot": "Hold HoldHistory"},
    "sampling.turns": {"sampling.draws": "Turn"},
}
REDUCED: dict[str, dict[str, str]] = {
    "data.tables": {"data.tables.reading": "TableForm"},
    "pipeline.methods": {"predicting.predictor": "Ensemble"},
    "sklearn": {"pipeline.config": "_Config=RunConfig"},
}


def names_of(module: str) -> Callable[[str], object]:
    """The `__getattr__` that serves a module's old names."""
    homes = (GONE | REDUCED)[module.removeprefix("bayesnn.")]

    def getattr_(name: str) -> object:
        for home, entries in homes.items():
            for old, _, new in (entry.partition("=") for entry in entries.split()):
                if old == name:
                    return getattr(importlib.import_module(f"bayesnn.{home}"), new or old)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return getattr_


def register() -> None:
    for old in GONE:
        module = sys.modules[f"bayesnn.{old}"] = ModuleType(f"bayesnn.{old}")
        vars(module).update(__getattr__=names_of(module.__name__), __path__=[])
