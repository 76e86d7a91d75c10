"""When a table gets the recipe, and the recipe's settings for its size."""

import logging
import math

from bayesnn.data.splits import Splits
from bayesnn.errors import InputError
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.methods import CONVERSION_OPTIONS
from bayesnn.pipeline.table.folds import pools_validation

log = logging.getLogger(__name__)

# Whoever sets one of these, and names no model, has one MLP's layout and prior in mind.
_NETWORK_OPTIONS = f"hidden components beta beta_grid optimizer {CONVERSION_OPTIONS}".split()
_DEFAULTS = {
    "model": "table",
    "hidden": [64, 64],
    "components": 10,
    "prior": "learned",
    "estimator": "weight",
    "lr": 0.01,
    "calibrate": True,
}
# From this many rows on: the batch size, the steps, and a beta for each design.
_BY_ROWS = {
    0: (64, 900, [0.01, 0.1, 0.25]),
    500: (128, 900, [0.01, 0.1, 0.25]),
    2000: (256, 2000, [0.03, 0.1]),
    12_000: (256, 4000, [0.05, 0.1]),
    250_000: (1024, 4000, [0.05, 0.1]),
}
_FEWEST_EPOCHS, _MOST_EPOCHS = 4, 300


def takes_recipe(config: RunConfig) -> bool:
    """Whether a config for a table names the recipe, or leaves the network open."""
    if "model" in config.model_fields_set or config.method != "bayesian":
        return config.model == "table"
    if given := [name for name in _NETWORK_OPTIONS if name in config.model_fields_set]:
        log.info("Training an MLP, as %s is set; add --model table for the recipe.", given[0])
    return not given


def with_recipe_defaults(config: RunConfig, splits: Splits) -> RunConfig:
    config = config.with_defaults(**_DEFAULTS)
    rows = len(splits.train[1]) + (len(splits.val[1]) if pools_validation(config, splits) else 0)
    batch_size, steps, betas = _BY_ROWS[max(least for least in _BY_ROWS if least <= rows)]
    config = config.with_defaults(batch_size=batch_size)
    if splits.schema.targets and not config.has_counts:
        config = config.with_defaults(noise="input")
    if "beta" not in config.model_fields_set:
        config = config.with_defaults(beta_grid=list(betas))
    epochs = math.ceil(steps / math.ceil(rows / config.batch_size))
    config = config.with_defaults(epochs=min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS))
    return config.with_defaults(check_every=math.ceil(config.epochs / 10))


def require_recipe_fits(config: RunConfig, splits: Splits) -> None:
    faults = {
        "needs a table": splits.schema.kind != "table",
        "needs method: bayesian": config.method != "bayesian",
        "needs at least 2 components": config.components < 2,
        "takes no prior: centered": config.prior == "centered",
        "takes no estimator: flipout": config.estimator == "flipout",
        "has no layers to exclude": bool(config.exclude),
    }
    for fault, applies in faults.items():
        if applies:
            raise InputError(f"the recipe for tables {fault}; change that, or pass --model mlp")
