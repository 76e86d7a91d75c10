"""Whether a fit has converged, judged from its history.

A decaying rate flattens the end of every curve. So progress is measured against the distance
travelled, which is the sum of the rates so far: a cosine schedule covers half of it in a quarter of
its epochs. The NLL is read and not the loss, whose KL may fall long after the predictions have
stopped changing. benchmarks/convergence.py counts the misses and the false alarms.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from bayesnn.training.options import NATURAL_LR, TrainerOptions

History = Sequence[Mapping[str, float]]

# The limits are in nats per example, or else a share of the NLL, which may sum many targets.
# The fall over the second half of the distance that calls for more epochs. A numeric target's NLL
# is the logarithm of its error, which goes on falling in a long run.
_FALL, _FALL_FOR_NUMBERS, _FALL_SHARE = 0.15, 0.4, 0.1
_SPIKE, _SPIKE_SHARE = 3.0, 1.0
_BLOW_UP = 4
_NO_CHANGE = 0.02
_MAX_BLOCKS = 20
# A curve that has kept this share of its first slope has not begun to level off.
_STRAIGHT = 0.5
_EPOCHS_FOR_TREND, _EPOCHS_FOR_SHAPE = 3, 6
# For each optimiser, a rate that is low, and the highest that is advised.
_LOW_RATE = {"adam": 1e-4, "natural": NATURAL_LR / 10}
_HIGH_RATE = {"adam": 1e-2, "natural": NATURAL_LR}


def why_unconverged(history: History, options: TrainerOptions) -> str | None:
    """What shows that training has not converged, and the setting to change; or else None.

    Args:
        history: the records that `Trainer.fit` returned. Any of them may lack `val_nll`.
        options: the trainer's.
    """
    if not history:
        return None
    finding = _too_fast(history, options) or _too_slow(history, options)
    return finding and f"training has not converged: {finding}"


def _too_fast(history: History, options: TrainerOptions) -> str | None:
    remedy = f"lower lr to {options.lr / 10:.2g}"
    nlls = [record["nll"] for record in history]
    if _is_guessing(history[-1]) and max(nlls) > 1.5 * nlls[-1]:
        return f"the NLL rose to {max(nlls):.3g}, and the model now only guesses; {remedy}"
    # The NLL starts as high where a noise is far too small, so the rate must be high too.
    is_very_high = options.lr > 10 * _HIGH_RATE[options.optimizer]
    if is_very_high and max(nlls) > _BLOW_UP * max(nlls[-1], 1) and nlls[-1] > math.log(2):
        return f"the NLL rose to {max(nlls):.3g}; {remedy}"
    # The NLL rightly rises while the KL's weight does, and wherever the KL falls by more.
    blocks = _in_blocks([record for record in history if record["epoch"] > options.kl_warmup])
    is_falling = _is_falling(history)
    for least, later in zip(itertools.accumulate(blocks, _lower), blocks[1:], strict=False):
        has_spiked = _rise(least, later) > max(_SPIKE, _SPIKE_SHARE * abs(least["nll"]))
        has_recovered = blocks[-1]["nll"] < least["nll"] - _NO_CHANGE and not is_falling
        ends_worse = later is blocks[-1] and _rise(least, later) > 2 * _limit(history)
        if (has_spiked and not has_recovered) or (ends_worse and options.patience is None):
            return (
                f"the NLL rose from {least['nll']:.3g} near epoch {least['epoch']:g} to "
                f"{later['nll']:.3g} near epoch {later['epoch']:g}; {remedy}"
            )
    return None


def _too_slow(history: History, options: TrainerOptions) -> str | None:
    count, first, last = len(history), history[0]["nll"], history[-1]["nll"]
    if options.patience is not None and count < options.epochs:
        return None  # The validation NLL had stopped falling.
    longer = f"raise epochs to {max(4 * count, 10)}"
    higher = min(
        max(10 * options.lr, 10 * _LOW_RATE[options.optimizer]), _HIGH_RATE[options.optimizer]
    )
    faster = f"raise lr to {higher:.2g}" if higher >= 2 * options.lr else longer
    is_flat = count > 1 and abs(first - last) < _NO_CHANGE
    is_low = options.lr <= _LOW_RATE[options.optimizer]
    if is_flat and (is_low or _is_guessing(history[-1])):
        return f"the NLL has hardly moved from {first:.3g}; {faster}"
    if is_low and _has_only_jumped(history):
        return f"the NLL moved only when the noise settled, and not with the weights; {faster}"
    if count < _EPOCHS_FOR_TREND:
        is_solved = "val_accuracy" in history[-1] and history[-1]["val_nll"] < _FALL
        epochs = "one epoch is" if count == 1 else "two epochs are"
        return None if is_solved else f"{epochs} too few for the NLL to level off; {longer}"
    if _is_straight(history):
        return f"the NLL fell from {first:.3g} to {last:.3g}, and has not levelled off; {faster}"
    if _is_falling(history):
        start = history[_halfway(history)]
        return (
            f"the NLL was still falling, from {start['nll']:.3g} in epoch {start['epoch']:g} to "
            f"{last:.3g} in epoch {count}; {longer}"
        )
    return None


def _has_only_jumped(history: History) -> bool:
    """Whether a numeric target's NLL was level before one jump, and after it."""
    nlls = [record["nll"] for record in history]
    if len(nlls) < _EPOCHS_FOR_SHAPE or "val_accuracy" in history[-1]:
        return False
    jump = max(range(1, len(nlls)), key=lambda index: abs(nlls[index] - nlls[index - 1]))
    sides = nlls[:jump], nlls[jump:]
    is_level = all(s[0] - s[-1] < _NO_CHANGE * max(abs(s[0]), 1) for s in sides)
    return is_level and jump >= _EPOCHS_FOR_TREND


def _is_guessing(record: Mapping[str, float]) -> bool:
    """An even guess among k classes has an accuracy of 1 / k and an NLL of log k."""
    if "val_accuracy" not in record or min(record["nll"], record["val_nll"]) < 0.95 * math.log(2):
        return False
    return record["val_accuracy"] < 1.15 * math.exp(-record["val_nll"])


def _is_falling(history: History) -> bool:
    """Whether the second half of the distance gained much, on the validation rows too."""
    fall, val_fall = _late_fall(history), _late_val_fall(history)
    if val_fall is None:  # Some of the fall may be overfitting.
        return fall > 2 * _limit(history)
    return fall > _limit(history) / 2 and val_fall > _limit(history)


def _is_straight(history: History) -> bool:
    """Whether the NLL fell about as fast in the second half of the distance as in the first."""
    if len(history) < _EPOCHS_FOR_SHAPE or not (middle := _halfway(history)):
        return False
    distances, val_fall = _distances(history), _late_val_fall(history)
    early, late = history[0]["nll"] - history[middle]["nll"], _late_fall(history)
    least = _NO_CHANGE * max(abs(history[-1]["nll"]) / 10, 1) / 2
    if min(early, late, late if val_fall is None else val_fall) < least:
        return False
    early_span, late_span = distances[middle] - distances[0], distances[-1] - distances[middle]
    return late * early_span > _STRAIGHT * early * late_span


def _late_fall(history: History) -> float:
    """The training NLL's fall since halfway. One jump, as when a noise settles, is no trend."""
    nlls = [record["nll"] for record in history[_halfway(history) :]]
    falls = sorted(before - after for before, after in itertools.pairwise(nlls))
    if len(falls) > _EPOCHS_FOR_TREND:
        falls[-1] = falls[-2]
    return sum(falls)


def _late_val_fall(history: History) -> float | None:
    """The validation NLL's fall since the check nearest to halfway, and 0 if it has turned up."""
    checked = [index for index, record in enumerate(history) if "val_nll" in record]
    if len(checked) < 2:
        return None
    middle = _halfway(history)
    start = min(checked[:-1], key=lambda index: abs(index - middle))
    nlls = [history[index]["val_nll"] for index in checked if index >= start]
    fall = nlls[0] - nlls[-1]
    return 0 if nlls[-1] - min(nlls) > fall / 4 else fall


def _distances(history: History) -> list[float]:
    """The sum of the rates up to the middle of each epoch, which is where its mean NLL belongs."""
    ends = [record["lr"] for record in history]
    if not sum(ends) > 0:  # An optimiser may have no rate.
        ends = [1.0] * len(ends)
    rates = [(start + end) / 2 for start, end in itertools.pairwise([ends[0], *ends])]
    return [done - rate / 2 for done, rate in zip(itertools.accumulate(rates), rates, strict=True)]


def _halfway(history: History) -> int:
    distances = _distances(history)
    return min(range(len(history)), key=lambda index: abs(distances[index] - distances[-1] / 2))


def _limit(history: History) -> float:
    has_classes = any("val_accuracy" in record for record in history)
    least = _FALL if has_classes or len(history) < _EPOCHS_FOR_SHAPE else _FALL_FOR_NUMBERS
    return max(least, _FALL_SHARE * abs(history[-1]["nll"]))


def _in_blocks(history: History) -> History:
    """Means over runs of epochs. On small data, one epoch's mean is of a few noisy steps."""
    count = min(len(history), _MAX_BLOCKS)
    runs = (
        history[k * len(history) // count : (k + 1) * len(history) // count] for k in range(count)
    )
    return [
        {key: statistics.fmean(record[key] for record in run) for key in ("nll", "loss")}
        | {"epoch": run[-1]["epoch"]}
        for run in runs
    ]


def _lower(first: Mapping[str, float], second: Mapping[str, float]) -> Mapping[str, float]:
    return min(first, second, key=lambda record: record["nll"])


def _rise(before: Mapping[str, float], after: Mapping[str, float]) -> float:
    return min(after[key] - before[key] for key in ("nll", "loss"))
