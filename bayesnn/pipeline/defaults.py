"""Settling what a config leaves to the data or to the machine."""

import logging
import math
from collections import ChainMap
from pathlib import Path
from typing import Any

import torch

from bayesnn.data.datasets import load_splits
from bayesnn.data.options import NAMED_SETS, DataOptions
from bayesnn.data.splits import Splits
from bayesnn.limits import check_epoch_limit
from bayesnn.pipeline import layerwise
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.methods import METHODS
from bayesnn.pipeline.networks import anchored
from bayesnn.pipeline.outputs import Output
from bayesnn.pipeline.spec import RunSpec, warn_of_unread_options
from bayesnn.pipeline.target_shape import is_far_from_log_normal, likelihood_for_zeros

log = logging.getLogger(__name__)

Values = dict[str, Any]

OWN_DATA_VAL_FRACTION = 0.15
# For one network, by the kind of data: the settings, the betas to try, and the steps.
_NETWORK = {
    "table": {"model": "mlp", "hidden": [50], "prior": "learned", "lr": 0.02, "batch_size": 256},
    "images": {"model": "cnn", "batch_size": 64},
    "features": {"model": "linear", "init_std": 0.05, "lr": 0.02, "batch_size": 256},
}
_BETAS = {"table": [0.1, 1.0], "images": [0.01, 0.1], "features": [0.3, 1.0]}
_STEPS = {"table": 2000, "images": 1000, "features": 1000}
_MIN_SIDE_FOR_CNN = 16

_RECIPE: Values = {
    "model": "table",
    "hidden": [64, 64],
    "components": 5,
    "prior": "learned",
    "estimator": "weight",
    "lr": 0.01,
    "calibrate": True,
}
# From this many rows on: the batch size and the steps; and the designs, with their betas.
_STEPS_BY_ROWS = {
    0: (64, 900),
    500: (128, 900),
    2000: (256, 2000),
    12_000: (256, 4000),
    250_000: (1024, 4000),
}
_DESIGNS_BY_ROWS = {
    0: "linear:0.25 smooth:0.1 binned:0.01 sparse-binned:0.03 sparse-binned:0.3",
    2000: "smooth:0.1 sparse-smooth:0.1 binned:0.03 sparse-binned:0.05 sparse-binned:0.3",
    12_000: "smooth:0.1 sparse-smooth:0.1 sparse-binned:0.1 sparse-binned:0.3",
}
# Words are many weak inputs, which every tempered design overfits.
_DESIGN_FOR_TEXT = "linear:1"
_RECIPE_MIN_EPOCHS, _RECIPE_MAX_EPOCHS = 4, 300


def resolve(given: RunConfig) -> tuple[RunSpec, Splits]:
    """Load the data, and settle all that the config leaves open."""
    check_epoch_limit(given.epochs, given.patience)
    of_data: Values = {}
    if given.data is not None and given.data not in NAMED_SETS:
        if "val_fraction" not in given.model_fields_set:
            of_data["val_fraction"] = OWN_DATA_VAL_FRACTION
        if given.likelihood != "gaussian" and given.task == "auto":
            of_data["task"] = "regression"
    options = given.part(DataOptions).model_copy(update=of_data)
    splits = load_splits(options, device=given.device, progress=given.progress)
    spec = RunSpec.of(given.settled(defaults_for(given, splits), of_data | places(given, splits)))
    warn_of_unread_options(given, spec, splits.schema)
    return spec, splits


def places(given: RunConfig, splits: Splits) -> Values:
    """The config's files by their full names, and this machine's number of threads."""
    return {
        "data": splits.name if given.data in (None, *NAMED_SETS) else given.data,
        "data_dir": given.data_dir and str(Path(given.data_dir).expanduser().resolve()),
        "threads": given.threads or torch.get_num_threads(),
    } | ({"model": anchored(given.model)} if given.has_own_model else {})


def defaults_for(given: RunConfig, splits: Splits) -> Values:
    """Those for this data. A table gets the recipe unless `model` or `method` differs."""
    kind = splits.schema.kind
    if given.has_own_model:
        return layerwise.defaults(given, splits)
    if given.data in (None, *NAMED_SETS) and kind == "images" and splits.name in NAMED_SETS:
        return {}
    is_open = "model" not in given.model_fields_set and given.method == "bayesian"
    takes_recipe = kind == "table" and (is_open or given.model == "table")
    defaults: Values = {}
    is_unnamed = not given.model_fields_set & {"likelihood", "noise"}
    if is_unnamed and (likelihood := likelihood_for_zeros(splits)):
        log.info("The target has many zeros, so its likelihood is %s.", likelihood)
        defaults["likelihood"] = likelihood
    elif is_unnamed and takes_recipe and is_far_from_log_normal(splits):
        log.info("The target has tiny or huge amounts, so its likelihood is zero-inflated.")
        defaults["likelihood"] = "zero-inflated"
    given = given.settled(defaults, {})
    defaults |= (_recipe_defaults if takes_recipe else _network_defaults)(given, splits)
    if "beta" in given.model_fields_set:
        defaults.pop("beta_grid", None)
    return defaults


def _recipe_defaults(given: RunConfig, splits: Splits) -> Values:
    rows = len(splits.train[1]) + (0 if splits.grouping.is_by_time else len(splits.val[1]))
    batch_size, steps = _STEPS_BY_ROWS[max(n for n in _STEPS_BY_ROWS if n <= rows)]
    designs = _DESIGNS_BY_ROWS[max(n for n in _DESIGNS_BY_ROWS if n <= rows)].split()
    if splits.schema.texts:
        designs.append(_DESIGN_FOR_TEXT)
    if given.beta_grid or "beta" in given.model_fields_set:
        kinds = dict.fromkeys(name.partition(":")[0] for name in designs)
        betas = dict.fromkeys(given.beta_grid or [given.beta])
        designs = [f"{kind}:{beta}" for kind in kinds for beta in betas]
    defaults: Values = _RECIPE | {"batch_size": batch_size, "designs": designs}
    if _has_noise(given, splits):
        defaults["noise"] = "input"
    values = ChainMap(given.model_dump(exclude_unset=True), defaults)
    epochs = math.ceil(steps / math.ceil(rows / values["batch_size"]))
    defaults["epochs"] = min(max(epochs, _RECIPE_MIN_EPOCHS), _RECIPE_MAX_EPOCHS)
    return defaults | {"check_every": math.ceil(values["epochs"] / 10)}


def _network_defaults(given: RunConfig, splits: Splits) -> Values:
    schema = splits.schema
    defaults: Values = dict(_NETWORK[schema.kind])
    if schema.kind == "images" and min(schema.input_shape[1:]) < _MIN_SIDE_FOR_CNN:
        defaults["model"] = "mlp"
    if len(splits.val[1]):
        defaults["calibrate"] = True
        if _has_noise(given, splits):
            defaults["noise"] = "auto"
        if METHODS[given.method].is_variational:
            defaults["beta_grid"] = list(_BETAS[schema.kind])
    values = ChainMap(given.model_dump(exclude_unset=True), defaults)
    steps_per_epoch = math.ceil(len(splits.train[1]) / values["batch_size"])
    defaults["epochs"] = max(10, math.ceil(_STEPS[schema.kind] / steps_per_epoch))
    return defaults | {"check_every": math.ceil(values["epochs"] / 20)}


def _has_noise(given: RunConfig, splits: Splits) -> bool:
    return bool(splits.schema.targets) and Output(given.likelihood, given.noise).is_standardized
