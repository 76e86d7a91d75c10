"""`fit`'s defaults: the priors, the first stds, beta, the rates and the length of training.

Most follow a tensor's scale, which is the root mean square of its weights when `fit` gets it. The
numbers were chosen on the validation rows of benchmarks/zoo.py.
"""

import glob
import math
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from bayesnn.convert.model import bayesianize
from bayesnn.convert.selection import Selectors, Slot, why_never, why_not_by_default
from bayesnn.convert.trained import is_layer, matrices
from bayesnn.errors import InputError
from bayesnn.posteriors import GaussianPosterior, GaussianPrior, named_posteriors

# The reference: torch's scale for a layer of 64 inputs, and this much data and training.
SCALE, ROWS, STEPS = 0.07, 7200, 2500

# A fresh tensor's prior std, at the reference. Before a BatchNorm, a narrower one costs no fit.
PRIOR_STD, BATCH_NORM_SHARE = 0.2, 0.45
# These stds are shares of the tensor's scale.
INIT_STD = 0.07
TRAINED_PRIOR_STD, TRAINED_INIT_STD = 0.15, 0.04

BETA, BETA_FOR_NUMBERS, STRONG_BETA, EPOCHS_FOR_BETA = 0.11, 0.04, 0.3, 8
# At the optimum, each weight that the data determines adds beta / 2 to the training set's NLL. So
# beta is at most this many rows per weight. Nearly all of a convolution's weights are determined.
BETA_PER_ROWS_PER_WEIGHT, CONVOLUTION_WEIGHT = 1.8, 6

# A fresh tensor's rate at the reference, and a trained one's over its scale.
RATE, TRAINED_RATE = 0.013, 0.017
BATCH_NORM_SPEED = 1.4  # Before a BatchNorm, a long step cannot change the outputs' scale.
HEAD_SHARE, ATTENTION_SHARE, ALL_TRAINED_SHARE = 0.3, 0.5, 0.3
# Rates fall in a network with more weight matrices than these.
SHALLOW_LAYERS, SHALLOW_ATTENTION_LAYERS = 6, 9
NARROW_OUTPUTS = 256
# Faster than this, the stds of a wide layer rise together before the data can hold them back.
STD_RATE, MAX_STD_RATE = 0.01, 0.03

# With a short memory, Adam's steps keep their size as the early, large gradients die away.
ADAM_BETAS = 0.9, 0.95

# Shares of the run.
LR_WARMUP, KL_WARMUP = 0.25, 0.4


def convert(
    model: nn.Module, trained: Collection[Tensor], num_data: int, exclude: Selectors = None
) -> None:
    """Give a plain model's weight matrices posteriors, in place. Biases and norms stay plain."""
    trainable = [slot for slot, _ in matrices(model) if not why_never(slot)]
    if not trainable:
        raise InputError("the model has no trainable weight matrix; unfreeze at least one layer")
    # transformers' Conv1D is GPT-2's linear layer.
    usual = [
        s for s in trainable if not why_not_by_default(s) or type(s.module).__name__ == "Conv1D"
    ]
    names = [glob.escape(slot.name) for slot in usual or trainable]
    bayesianize(model, include=names, exclude=exclude, inplace=True)
    has_batch_norm = _has(model, "BatchNorm")
    for _, posterior in named_posteriors(model):
        assert isinstance(posterior, GaussianPosterior)
        weights, scale = posterior.mean, _scale_of(posterior.mean)
        if weights in trained:
            prior, share = GaussianPrior(weights, TRAINED_PRIOR_STD * scale), TRAINED_INIT_STD
        else:
            # More rows weaken the prior's pull on the means, and a narrower one restores some.
            std = PRIOR_STD * max(1, scale / SCALE) ** 0.7 * min(1, ROWS / num_data) ** 0.25
            std *= BATCH_NORM_SHARE if has_batch_norm and weights.ndim > 2 else 1
            prior, share = GaussianPrior(0.0, std), INIT_STD
        posterior.prior = prior.for_weights(weights)
        # A tensor that starts at zero is meant to have no effect at first.
        posterior.init_std = share * max(_root_mean_square(weights), scale / 20)
        posterior.reset_std()


def batch_size(num_data: int) -> int:
    return 64 if num_data < 20_000 else 128


def trainer_options(
    model: nn.Module,
    trained: Collection[Tensor],
    steps_per_epoch: int,
    given: dict[str, Any],
    *,
    num_data: int,
    has_classes: bool,
) -> dict[str, Any]:
    """The `given` options, and defaults for the rest."""
    epochs = given.get("epochs") or _epochs(steps_per_epoch, is_pretrained(model, trained))
    # Short training has no time to overfit, and the weights' noise only slows it.
    beta = (BETA if has_classes else BETA_FOR_NUMBERS) * min(1, epochs / EPOCHS_FOR_BETA)
    defaults: dict[str, Any] = {
        "epochs": epochs,
        "beta": _rounded(min(beta, _highest_beta(model, num_data))),
        "kl_warmup": KL_WARMUP * epochs,
    }
    if not given.keys() & {"patience", "scheduler", "out"}:
        # Validation then only shows the progress, so it should cost little.
        defaults |= {"check_every": math.ceil(epochs / 3), "val_samples": 1}
    if given.get("optimizer", "adam") == "adam":
        steps = epochs * steps_per_epoch
        defaults["lr"], scales = _rates(model, trained, steps)
        std_rate = min(STD_RATE * max(1, 1000 / steps), MAX_STD_RATE)
        for _, posterior in named_posteriors(model):
            if isinstance(posterior, GaussianPosterior):
                scales[posterior.log_std] = std_rate / (given.get("lr") or defaults["lr"])
        defaults["lr_scales"] = {n: scales[p] for n, p in model.named_parameters() if p in scales}
        defaults["adam_betas"] = ADAM_BETAS
        if given.get("scheduler") is None:
            defaults["lr_warmup"] = LR_WARMUP * epochs
    return defaults | given


def is_pretrained(model: nn.Module, trained: Collection[Tensor]) -> bool:
    """Whether most of its layers' weights, frozen or not, have been trained."""
    layers = [w for slot, w in matrices(model) if is_layer(slot) and not _is_fixed_table(slot, w)]
    return 2 * sum(w.numel() for w in layers if w in trained) > sum(w.numel() for w in layers)


def strong_beta(model: nn.Module, num_data: int) -> float:
    """The beta for a second try, if the first overfits."""
    return _rounded(min(STRONG_BETA, 3 * _highest_beta(model, num_data)))


def _epochs(steps_per_epoch: int, is_short: bool) -> int:
    steps, least, most = (400, 3, 30) if is_short else (3000, 10, 500)
    return min(max(round(steps / steps_per_epoch), least), most)


def _highest_beta(model: nn.Module, num_data: int) -> float:
    """An embedding does not count, as an example meets few of its rows."""
    counts = (w.numel() * (CONVOLUTION_WEIGHT if w.ndim > 2 else 1) for w in _layers(model))
    return BETA_PER_ROWS_PER_WEIGHT * num_data / max(sum(counts), 1)


def _rates(
    model: nn.Module, trained: Collection[Tensor], steps: int
) -> tuple[float, dict[Tensor, float]]:
    """The typical weight's rate, which biases and norms take too, and each matrix's factor on it.

    Rates are lower in wide layers, deep networks and attention, and higher in a short run.
    """
    layers = _layers(model)
    depth = max(len(layers), 1)
    share = fresh_share = min(1, math.sqrt(SHALLOW_LAYERS / depth))
    if _has(model, "Attention"):
        share *= ATTENTION_SHARE
        fresh_share = share * min(1, math.sqrt(SHALLOW_ATTENTION_LAYERS / depth))
    speed = min(max((STEPS / steps) ** 0.3, 0.5), 2)
    rates, has_batch_norm = {}, _has(model, "BatchNorm")
    for slot, weights in matrices(model):
        scale = _scale_of(weights)
        if weights in trained:
            rates[weights] = TRAINED_RATE * share * scale
        elif not is_layer(slot):
            rates[weights] = RATE * speed * (scale / SCALE) ** 0.7
        else:
            rates[weights] = RATE * speed * fresh_share * min(1, scale / SCALE) ** 0.7
            # The scale follows the number of inputs, but many outputs make a layer wide too.
            inputs = weights[0].numel()
            rates[weights] *= min(1, math.sqrt(max(inputs, NARROW_OUTPUTS) / len(weights)))
            rates[weights] *= BATCH_NORM_SPEED if has_batch_norm and weights.ndim > 2 else 1
    if len(layers) > 1 and not is_pretrained(model, trained):
        rates[layers[-1]] *= HEAD_SHARE
    if all(weights in trained for weights in rates):  # It has no new layer to adapt to.
        rates = {weights: ALL_TRAINED_SHARE * rate for weights, rate in rates.items()}
    sizes = {weights: weights.numel() for weights in layers or rates}
    mean_log = sum(size * math.log(rates[w]) for w, size in sizes.items()) / max(
        sum(sizes.values()), 1
    )
    typical = _rounded(math.exp(mean_log)) if sizes else RATE
    # Equal factors share a group of the optimiser, which a GPU steps at once.
    return typical, {w: 2 ** (round(4 * math.log2(r / typical)) / 4) for w, r in rates.items()}


def _layers(model: nn.Module) -> list[Tensor]:
    """The trainable matrices, other than embeddings."""
    dense = (w for slot, w in matrices(model) if is_layer(slot))
    return [weights for weights in dense if weights.requires_grad]


def _has(model: nn.Module, kind: str) -> bool:
    return any(kind in type(module).__name__ for module in model.modules())


def _is_fixed_table(slot: Slot, weights: Tensor) -> bool:
    """Whether it is frozen, and kept beside the layers and not in one, as word vectors may be."""
    is_beside = why_not_by_default(slot) is not None and any(slot.module.children())
    return is_beside and not weights.requires_grad


def _scale_of(weights: Tensor) -> float:
    """Their root mean square, but at least half of torch's usual one, as they may start at 0."""
    usual = (3 * max(len(weights), weights[0].numel())) ** -0.5
    return max(_root_mean_square(weights), usual / 2)


def _root_mean_square(weights: Tensor) -> float:
    return weights.detach().float().square().mean().sqrt().item()


def _rounded(value: float) -> float:
    """To two digits, so that a value in a note can be passed back."""
    return float(f"{value:.2g}")
