"""Settling what a config leaves to the data or to the machine."""

import math
from pathlib import Path

import torch

from bayesnn.data import mnist
from bayesnn.data.datasets import load_splits
from bayesnn.data.splits import Splits
from bayesnn.limits import check_epoch_limit
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.ignored import warn_ignored_in_training
from bayesnn.pipeline.methods import method_of
from bayesnn.pipeline.networks import anchored
from bayesnn.pipeline.table.defaults import takes_recipe, with_recipe_defaults

OWN_DATA_VAL_FRACTION = 0.15
_TABLE_DEFAULTS = {
    "model": "mlp",
    "hidden": [50],
    "prior": "learned",
    "lr": 0.02,
    "batch_size": 256,
}
_HEAD_DEFAULTS = {"model": "linear", "init_std": 0.05, "lr": 0.02, "batch_size": 256}
_BETAS = {"table": (0.1, 1.0), "images": (0.01, 0.1), "features": (0.3, 1.0)}
_STEPS = {"table": 2000, "images": 1000, "features": 1000}


def resolve(config: RunConfig) -> tuple[RunConfig, Splits]:
    """Load the data, and settle all that the config left to the data or to the machine."""
    check_epoch_limit(config.epochs, config.patience)
    is_own_data = config.data is not None and config.data not in mnist.NAMES
    if is_own_data:
        config = config.with_defaults(val_fraction=OWN_DATA_VAL_FRACTION)
    if is_own_data and config.likelihood != "gaussian" and config.task == "auto":
        config = config.model_copy(update={"task": "regression"})
    splits = load_splits(config)
    resolved = with_data_defaults(with_places(config, splits), splits)
    warn_ignored_in_training(config, resolved, splits.schema)
    return resolved, splits


def with_places(config: RunConfig, splits: Splits) -> RunConfig:
    """With its files named in full, and this machine's number of threads."""
    settled = {
        "data": splits.name if config.data in (None, *mnist.NAMES) else config.data,
        "data_dir": config.data_dir and str(Path(config.data_dir).expanduser().resolve()),
        "threads": config.threads or torch.get_num_threads(),
    }
    if config.has_own_model:
        settled["model"] = anchored(config.model)
    return config.model_copy(update=settled)


def with_data_defaults(config: RunConfig, splits: Splits) -> RunConfig:
    """Fill in what the user left open with values that suit their own data."""
    kind = splits.schema.kind
    if config.data in mnist.NAMES and kind == "images":
        return config
    if kind == "table" and takes_recipe(config):
        return with_recipe_defaults(config, splits)
    chooses_beta = method_of(config).is_variational and "beta" not in config.model_fields_set
    if len(splits.val[1]):
        config = config.with_defaults(calibrate=True)
        if splits.schema.task == "regression" and not (config.has_own_model or config.has_counts):
            config = config.with_defaults(noise="auto")
        if chooses_beta:
            config = config.with_defaults(beta_grid=list(_BETAS[kind]))
    if kind != "images":
        config = config.with_defaults(**(_TABLE_DEFAULTS if kind == "table" else _HEAD_DEFAULTS))
    else:
        is_tiny = min(splits.schema.input_shape[1:]) < 16
        config = config.with_defaults(model="mlp" if is_tiny else "cnn", batch_size=64)
    steps_per_epoch = math.ceil(len(splits.train[1]) / config.batch_size)
    config = config.with_defaults(epochs=max(10, math.ceil(_STEPS[kind] / steps_per_epoch)))
    return config.with_defaults(check_every=math.ceil(config.epochs / 20))
