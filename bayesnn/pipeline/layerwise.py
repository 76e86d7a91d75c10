"""`fit`'s settings for the user's own network, which nobody has tuned a recipe for."""

import math
from typing import Any

from bayesnn import environment as env
from bayesnn.convert.trained import trained_matrices
from bayesnn.data.splits import Splits
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.spec import RunSpec
from bayesnn.posteriors import named_posteriors
from bayesnn.predicting.passes import Member
from bayesnn.training import recipe
from bayesnn.training.options import TrainerOptions

_OF_A_PRIOR = {"prior_std", "prior_std2", "prior_pi"}
_NUM_CHECKS = 20


def defaults(given: RunConfig, splits: Splits) -> dict[str, Any]:
    """They follow a network from the user's factory, and the number of training rows."""
    rows = len(splits.train[1])
    spec = RunSpec.of(given.settled({"batch_size": recipe.batch_size(rows)}, {}))
    with env.seeded(spec.seed):
        member = spec.plain_member(splits.schema, spec.output.noises(splits.schema)[0])
    options = _options(member, spec.training, rows, given.model_fields_set & {"epochs"})
    values = {name: options[name] for name in options.keys() & TrainerOptions.model_fields}
    values |= {
        "batch_size": spec.training.batch_size,
        "check_every": 1 if given.patience else math.ceil(values["epochs"] / _NUM_CHECKS),
        "calibrate": len(splits.val[1]) > 0,
        "layerwise_lr": values.pop("optimizer") == "adam",
    }
    if not spec.method.is_variational:
        del values["beta"], values["kl_warmup"]
    elif not any(named_posteriors(member.model)):
        values |= {"init_std": None, "estimator": "weight"}
        values |= {} if given.model_fields_set & _OF_A_PRIOR else {"prior": "layerwise"}
    return values


def rates(member: Member, training: TrainerOptions, num_data: int) -> dict[str, Any]:
    """The arguments for `Trainer` that no config holds, such as each layer's rate."""
    options = _options(member, training, num_data, {"epochs", "lr"})
    return {name: options[name] for name in options.keys() - TrainerOptions.model_fields}


def _options(
    member: Member, training: TrainerOptions, num_data: int, settled: set[str]
) -> dict[str, Any]:
    """What `fit` would give `Trainer`, if it were given the `settled` options of `training`."""
    return recipe.trainer_options(
        member.model,
        trained_matrices(member.model),
        math.ceil(num_data / training.batch_size / training.accumulate / env.world_size()),
        training.model_dump(include=settled | {"optimizer"}),
        num_data=num_data,
        has_classes=member.likelihood.takes_logits,
    )
