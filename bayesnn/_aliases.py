"""Keeps the module names of released versions importable, for old pickles and programs."""

import functools
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module, and the modules that now hold its names.
MOVED = {
    "batches": ["inference.batches", "sampling.calls"],
    "convert.one_draw": ["sampling.one_draw"],
    "elbo": ["inference.objectives"],
    "evaluation.diagnostics": ["reports.diagnostics"],
    "evaluation.headline": ["reports.headline"],
    "evaluation.plots": ["reports.plots"],
    "evaluation.report": ["reports.report"],
    "evidence": ["inference.evidence"],
    "holds": ["sampling.holds", "posteriors.slot"],
    "kl": ["posteriors.kl"],
    "modes": ["sampling.modes", "sampling.holds", "sampling.one_draw"],
    "posterior": ["posteriors.gaussian", "posteriors.base"],
    "prediction": ["inference.predict", "inference.predictor"],
    "prediction.bulk": ["inference.predict"],
    "prediction.draws": ["sampling.draws", "sampling.evaluating"],
    "prediction.predictor": ["inference.predictor"],
    "predictive": ["likelihoods", "likelihoods.targets"],
    "priors": ["posteriors.priors"],
    "recipes": [],
    "recipes.assessment": ["reports.assessment"],
    "recipes.calibration": ["pipeline.calibration"],
    "recipes.certify": ["runs.certify"],
    "recipes.config": ["pipeline.config", "pipeline.options", "pipeline.config_file"],
    "recipes.datasets": ["pipeline.datasets"],
    "recipes.evaluate": ["reports.evaluate"],
    "recipes.fitting": ["pipeline.fitting", "pipeline.defaults", "runs.train"],
    "recipes.folders": ["runs.folders", "runs.contents"],
    "recipes.models": ["pipeline.models", "pipeline.methods"],
    "recipes.predict": ["runs.predict", "data.inputs"],
    "recipes.run": ["runs.run", "pipeline.fitted", "pipeline.methods"],
    "recipes.splits": ["pipeline.splits"],
    "recipes.train": ["runs.train"],
    "sharding": ["kernels.sharding"],
    "training.files": ["files"],
}


class _Aliases(MetaPathFinder, Loader):
    """Imports a moved module as one that has the names of its new homes."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "bayesnn" or name not in MOVED:
            return None
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        old_name = module.__name__.removeprefix("bayesnn.")
        for home in reversed(MOVED[old_name]):
            names = vars(importlib.import_module(f"bayesnn.{home}"))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})
        vars(module)["__getattr__"] = functools.partial(_moved_child, old_name)


def _moved_child(parent: str, name: str) -> ModuleType:
    """Serves `bayesnn.recipes.run` as an attribute, where nobody has imported it by that name."""
    if f"{parent}.{name}" not in MOVED:
        raise AttributeError(f"module 'bayesnn.{parent}' has no attribute {name!r}")
    return importlib.import_module(f"bayesnn.{parent}.{name}")


def install() -> None:
    # First, or a __pycache__ that an old checkout left behind would pass for a package.
    sys.meta_path.insert(0, _Aliases())
