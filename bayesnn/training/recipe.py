"""`fit`'s defaults: the prior, the first stds, the learning rates and the length of training.

Most follow a tensor's scale, the root mean square of its weights when `fit` gets it. The numbers
were chosen on the validation rows of benchmarks/zoo.py.
"""

import glob
import math
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from bayesnn.convert.model import bayesianize
from bayesnn.convert.selection import EMBEDDINGS, Selectors, why_never, why_not_by_default
from bayesnn.convert.trained import matrices
from bayesnn.errors import InputError
from bayesnn.posteriors import GaussianPosterior, GaussianPrior, named_posteriors

BETA = 0.1
INIT_STD, PRIOR_STD, RATE = 0.2, 10.0, 0.1
PRIOR_ROWS, PRIOR_POWER = 7200, 0.5
TRAINED_INIT_STD, TRAINED_PRIOR_STD, TRAINED_RATE = 0.02, 0.3, 0.01
STD_RATE = 0.01
MAX_RATE = 1.0
VECTOR_RATE = 1.0
WARMUP_SHARE = 0.1
STEPS, TRAINED_STEPS = 3000, 300
NUM_CHECKS = 4


def scale_of(weights: Tensor) -> float:
    """Their root mean square, but at least a share of torch's usual one, as they may start at 0."""
    usual = (3 * max(len(weights), weights[0].numel())) ** -0.5
    return max(_root_mean_square(weights), usual / 2)


def _root_mean_square(weights: Tensor) -> float:
    return weights.detach().float().square().mean().sqrt().item()


def convert(
    model: nn.Module, trained: Collection[Tensor], num_data: int, exclude: Selectors = None
) -> None:
    """Give a plain model's weight matrices posteriors, in place. Biases and norms stay plain."""
    trainable = [slot for slot, _ in matrices(model) if not why_never(slot)]
    known = [slot for slot in trainable if not why_not_by_default(slot)]
    if not trainable:
        raise InputError("the model has no trainable weight matrix; unfreeze at least one layer")
    bayesianize(
        model,
        include=[glob.escape(s.name) for s in known or trainable],
        exclude=exclude,
        inplace=True,
    )
    for _, posterior in named_posteriors(model):
        assert isinstance(posterior, GaussianPosterior)
        weights, scale = posterior.mean, scale_of(posterior.mean)
        if weights in trained:
            prior = GaussianPrior(weights, TRAINED_PRIOR_STD * scale)
        else:
            prior = GaussianPrior(
                0.0, PRIOR_STD * min(1, PRIOR_ROWS / num_data) ** PRIOR_POWER * scale
            )
        share = TRAINED_INIT_STD if weights in trained else INIT_STD
        posterior.prior = prior.for_weights(weights)
        posterior.init_std = share * max(_root_mean_square(weights), scale / 20)
        posterior.reset_std()


def learning_rates(model: nn.Module, trained: Collection[Tensor]) -> tuple[float, dict[str, float]]:
    """The typical weight's rate, and the factor on it for each parameter, by name."""
    rates, sizes = {}, {}
    for slot, weights in matrices(model):
        if weights.requires_grad:
            rates[weights] = min(
                (TRAINED_RATE if weights in trained else RATE) * scale_of(weights), MAX_RATE
            )
            sizes[weights] = 1 if isinstance(slot.module, EMBEDDINGS) else weights.numel()
    typical = math.exp(sum(sizes[w] * math.log(rates[w]) for w in rates) / sum(sizes.values()))
    for _, posterior in named_posteriors(model):
        if isinstance(posterior, GaussianPosterior):
            rates[posterior.log_std] = STD_RATE
    return typical, {
        name: rates.get(p, VECTOR_RATE * typical) / typical for name, p in model.named_parameters()
    }


def batch_size(num_data: int) -> int:
    return 64 if num_data < 20_000 else 128


def epochs(steps_per_epoch: int, is_trained: bool) -> int:
    steps, least, most = (TRAINED_STEPS, 3, 20) if is_trained else (STEPS, 10, 1000)
    return min(max(round(steps / steps_per_epoch), least), most)


def trainer_options(
    model: nn.Module, trained: Collection[Tensor], steps_per_epoch: int, given: dict[str, Any]
) -> dict[str, Any]:
    """The `given` options, and defaults for the rest."""
    count = given.get("epochs") or epochs(steps_per_epoch, bool(trained))
    defaults = {"epochs": count, "beta": BETA, "check_every": math.ceil(count / NUM_CHECKS)}
    if given.get("optimizer", "adam") == "adam":
        defaults["lr"], defaults["lr_scales"] = learning_rates(model, trained)
        if given.get("scheduler") is None:
            defaults["lr_warmup"] = WARMUP_SHARE * count
    return defaults | given
