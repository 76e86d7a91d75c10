"""`fit`'s settings for the user's own network, which nobody has tuned a recipe for."""

import math
from typing import Any

from torch import nn

from bayesnn import environment as env
from bayesnn.convert.trained import trained_matrices
from bayesnn.data.splits import Splits
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.spec import RunSpec
from bayesnn.posteriors import named_posteriors
from bayesnn.training import recipe
from bayesnn.training.options import TrainerOptions

_OF_A_PRIOR = {"prior_std", "prior_std2", "prior_pi"}


def defaults(given: RunConfig, splits: Splits) -> dict[str, Any]:
    """They follow a network from the user's factory, and the number of training rows."""
    spec, chosen, rows = RunSpec.of(given), given.model_fields_set, len(splits.train[1])
    with env.seeded(spec.seed):
        model, _ = spec.plain_member(splits.schema, spec.output.noises(splits.schema)[0])
    batch_size = given.batch_size if "batch_size" in chosen else recipe.batch_size(rows)
    steps = math.ceil(rows / batch_size / given.accumulate / env.world_size())
    options = spec.training.model_dump(include=chosen & {"epochs", "optimizer"})
    options = recipe.trainer_options(model, trained_matrices(model), steps, options)
    values = {
        name: options[name] for name in options.keys() & TrainerOptions.model_fields.keys() - chosen
    }
    values |= {"batch_size": batch_size, "calibrate": len(splits.val[1]) > 0}
    values["layerwise_lr"] = spec.training.optimizer == "adam"
    if not spec.method.is_variational:
        values.pop("beta", None)
    elif not any(named_posteriors(model)):
        values |= {"init_std": None, "estimator": "weight"}
        values |= {} if chosen & _OF_A_PRIOR else {"prior": "layerwise"}
    return values


def rates(model: nn.Module, training: TrainerOptions) -> dict[str, Any]:
    """The arguments for `Trainer` that no config holds: each layer's rate, and their warm-up."""
    given = {"epochs": training.epochs, "optimizer": training.optimizer}
    options = recipe.trainer_options(model, trained_matrices(model), 1, given)
    return {
        name: value for name, value in options.items() if name not in TrainerOptions.model_fields
    }
