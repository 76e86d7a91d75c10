"""`Novelty`: a score for each example, from the pass that predicts it.

1. Each layer that is read gives a vector of features.
2. Its signal is the log Mahalanobis distance to the nearest cluster of training features.
3. Each signal is standardised on held-out rows, and a soft maximum joins them. So one layer that
   finds an input strange is enough.
4. The result is scaled to give held-out rows a median of 1, and to put 5% of them above 2.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn.devices import cpu_by_default
from bayesnn.errors import InputError
from bayesnn.likelihoods.targets import values_of
from bayesnn.predicting.novelty.clusters import MIN_AVERAGED, Sizes
from bayesnn.predicting.novelty.distances import Distances, Float32Module
from bayesnn.predicting.novelty.features import Features, Run, Tap, find_taps, reading
from bayesnn.predicting.novelty.padding import Padding
from bayesnn.sampling.calls import Inputs, device_of

FALSE_ALARMS, THRESHOLD = 0.05, 2.0
_MAX_SCORE = 1e6  # That of an input that is not finite.
# More rows hardly change the clusters, unless there are many classes.
_ROWS, _ROWS_PER_CLASS, _MAX_VALUES = 4096, 10, 2**26
_PROBED_BATCHES, _NUM_FOLDS, _ROWS_AT_ONCE = 3, 5, 512
# With these many held-out rows, the share of false alarms has a standard error of 0.3 to 0.5%.
_MIN_HELD_OUT, _MAX_HELD_OUT = 2000, 5000
# From this width on, a network's input is pixels or the like, and no row of a table.
_WIDE, _MIN_DAMPED_WIDTH = 256, 16
# Where most rows are alike, as in a table of a few categories, these keep the scales finite.
_MIN_SPREAD, _MIN_GAP, _TIE = 0.05, 0.5, 1e-3
# The two kinds of signal that only wide layers have start this many spreads higher. Like the other
# settings, it was chosen on held-out classes and on corrupted copies of the training data.
_HEAD_START = 0.5


class Novelty(Float32Module):
    """What the inputs of a model's layers look like on the training data. It holds no row of it.

    Attributes:
        threshold: the score that 5% of familiar examples exceed.
        signals, offsets: the affine map from the log distances to what the soft maximum joins.
        slope, intercept: the affine map after it, before a softplus keeps the score positive.
    """

    threshold: Tensor
    signals: Tensor
    offsets: Tensor
    slope: Tensor
    intercept: Tensor

    def __init__(self, taps: Sequence[Tap], distances: Distances, num_signals: int) -> None:
        super().__init__()
        self.taps, self.distances = list(taps), distances
        self._add_buffers(signals=(num_signals, 2 * len(taps)), offsets=(num_signals,))
        self._add_buffers(slope=(), intercept=(), threshold=())

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        model: nn.Module,
        run: Run,
        train: Iterable[tuple[Inputs, Any]],
        val: Iterable[Inputs],
        *,
        has_classes: bool,
    ) -> "Novelty | None":
        """Learn what is familiar, or give None if there is no layer to read or under 10 rows.

        Args:
            model: the network, or a mixture or an ensemble of them.
            run: makes one deterministic pass of each network, on a batch of inputs.
            train: batches of inputs and targets, in a random order. They are read twice.
            val: batches of inputs that it was not trained on. There may be few, or none.
            has_classes: whether the targets are labels.
        """
        probed = itertools.islice(train, _PROBED_BATCHES)
        networks = find_taps(model, run, [(x, len(values_of(y))) for x, y in probed])
        taps = [tap for network in networks for tap in network]
        seen, labels = _collected(model, run, taps, train, has_classes, _ROWS)
        unseen, _ = _collected(model, run, taps, ((x, None) for x in val), False, _MAX_HELD_OUT)
        taps = [tap for tap in taps if tap.layer in seen and (not unseen or tap.layer in unseen)]
        if not taps:
            return None
        ends = [[i for i, tap in enumerate(taps) if tap in network] for network in networks]
        firsts, lasts = ([each[end] for each in ends if each] for end in (0, -1))
        widths = [seen[tap.layer][0].shape[1] for tap in taps]
        is_damped = [
            width >= (_WIDE if index in firsts else _MIN_DAMPED_WIDTH)
            for index, width in enumerate(widths)
        ]
        with cpu_by_default(), _in_full_precision("cpu"):
            rows, held_out = (_side_by_side(each, taps, sum(widths)) for each in (seen, unseen))
            if not (is_finite := _is_finite(rows)).all():
                rows, labels = rows[is_finite], None if labels is None else labels[is_finite]
            if len(rows) < 2 * MIN_AVERAGED:
                return None

            sizes = Sizes.of(len(rows), max(widths))

            def fitted(kept: Tensor | slice) -> Distances:
                of_kept = None if labels is None else labels[kept]
                return Distances.fit(rows[kept], of_kept, widths, is_damped, sizes)

            distances = fitted(slice(None))
            logs = _with_out_of_fold(held_out, rows, distances, fitted)
            wide_inputs = [index for index in firsts if widths[index] >= _WIDE]
            wide_heads = [index for index in lasts if widths[index] >= _WIDE and has_classes]
            signals, offsets = _standardised_signals(logs, wide_inputs, wide_heads)
            novelty = cls(taps, distances, len(offsets))
            novelty._calibrate(signals, offsets, logs)
        return novelty.to(device_of(model))

    def _calibrate(self, signals: Tensor, offsets: Tensor, logs: Tensor) -> None:
        joined = F.linear(logs, signals, offsets).logsumexp(1)
        # A new row exceeds the k-th of n with a chance of 1 − k / (n + 1).
        level = min(((1 - FALSE_ALARMS) * (len(joined) + 1) - 1) / (len(joined) - 1), 1)
        typical, limit = joined.quantile(0.5), joined.quantile(level) + _TIE
        at_typical, at_limit = (math.log(math.expm1(score)) for score in (1, THRESHOLD))
        self.signals[:], self.offsets[:] = signals, offsets
        self.slope.fill_((at_limit - at_typical) / (limit - typical).clamp_min(_MIN_GAP))
        self.intercept.fill_(at_typical - self.slope * typical)
        self.threshold.fill_(THRESHOLD)

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[Callable[[], Tensor]]:
        """After a pass of `model` inside, call the result for each example's score."""
        with reading(model, self.taps) as features:
            yield lambda: self._scores(features)

    def _scores(self, features: Features) -> Tensor:
        if not features:
            raise InputError(
                "the model called none of the layers that its novelty score reads; calibrate it "
                "again, with train_data like these inputs"
            )
        first, offsets = next(iter(features.values()))[0], self.offsets
        parts = []
        for index, (tap, width) in enumerate(zip(self.taps, self.distances.widths, strict=True)):
            if sum(part.shape[1] for part in features.get(tap.layer, ())) == width:
                parts += features[tap.layer]
            else:  # This pass took another branch.
                parts.append(first.new_zeros(first.shape[0], width))
                offsets = offsets.masked_fill(self.signals[:, index] != 0, -math.inf)
        with _in_full_precision(first.device.type):
            logs = self.distances(torch.cat(parts, 1))
            joined = F.linear(logs, self.signals.to(logs.dtype), offsets.to(logs.dtype))
        scores = F.softplus(joined.logsumexp(1) * self.slope + self.intercept)
        # ONNX Runtime's minima and maxima may drop a NaN, and its sums do not.
        return scores.where(logs.sum(1) < math.inf, _MAX_SCORE)

    def description(self) -> dict[str, Any]:
        """All but its tensors, as JSON values."""
        sizes = {name: getattr(self.distances, name) for name in ("widths", "rank", "num_clusters")}
        taps = [
            tap._asdict() | {"paddings": [padding._asdict() for padding in tap.paddings]}
            for tap in self.taps
        ]
        return {"taps": taps, "distances": sizes, "num_signals": len(self.offsets)}

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Novelty":
        """One that is ready for `load_state_dict`."""
        taps = [
            Tap(**tap | {"paddings": tuple(Padding(**each) for each in tap["paddings"])})
            for tap in description["taps"]
        ]
        return cls(taps, Distances(**description["distances"]), description["num_signals"])


def _collected(
    model: nn.Module,
    run: Run,
    taps: Sequence[Tap],
    batches: Iterable[tuple[Inputs, Any]],
    has_classes: bool,
    num_rows: int,
) -> tuple[dict[str, list[Tensor]], Tensor | None]:
    """The features of each batch, on the CPU, for the layers that all batches reach; and labels."""
    layers: dict[str, list[Tensor]] = {tap.layer: [] for tap in taps}
    labels, classes, rows, values = [], set(), 0, 0
    for inputs, target in batches if taps else ():
        with reading(model, taps) as features:
            run(inputs)
        layers = {layer: parts for layer, parts in layers.items() if layer in features}
        for layer, parts in layers.items():
            parts.append(torch.cat(features[layer], 1).cpu().float())
            values += parts[-1].numel()
        size = next((len(parts[-1]) for parts in layers.values()), 0)
        # A map of labels, or soft ones, start no clusters.
        if has_classes := has_classes and _is_label_each(values_of(target), size):
            labels.append(values_of(target).flatten().cpu().long())
            classes.update(labels[-1].tolist())
        if (rows := rows + size) >= max(num_rows, _ROWS_PER_CLASS * len(classes)):
            break
        if values >= _MAX_VALUES:
            break
    return layers if rows else {}, torch.cat(labels) if has_classes and labels else None


def _is_label_each(target: object, size: int) -> bool:
    return isinstance(target, Tensor) and target.numel() == size and bool((target % 1 == 0).all())


def _side_by_side(layers: dict[str, list[Tensor]], taps: Sequence[Tap], width: int) -> Tensor:
    """It empties `layers` as it goes, which halves the memory."""
    count = sum(map(len, layers[taps[0].layer])) if layers else 0
    rows, start = torch.empty(count, width, dtype=torch.float32), 0
    for tap in taps if layers else ():
        features = torch.cat(layers.pop(tap.layer))
        rows[:, start : (start := start + features.shape[1])] = features
    return rows


def _is_finite(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).isfinite()


def _logs(distances: Distances, rows: Tensor) -> Tensor:
    return torch.cat([distances(chunk) for chunk in rows.split(_ROWS_AT_ONCE)])


def _with_out_of_fold(
    unseen: Tensor, rows: Tensor, distances: Distances, fitted: Callable[[Tensor], Distances]
) -> Tensor:
    """The unseen rows' log distances, and if they are few, those of training rows out of fold."""
    held_out = _logs(distances, unseen)
    held_out = held_out[_is_finite(held_out)]
    folds, parts = torch.arange(len(rows)) % _NUM_FOLDS, []
    for fold in range(_NUM_FOLDS):
        if len(held_out) + sum(map(len, parts)) < _MIN_HELD_OUT:
            parts.append(_logs(fitted(folds != fold), rows[folds == fold]))
    if not parts:
        return held_out
    logs = torch.cat(parts)
    # A fold's clusters have fewer rows, and so fit worse. The gap to the distances in sample
    # shows by how much (Burman 1989).
    in_sample = torch.cat([_logs(distances, rows[folds == fold]) for fold in range(len(parts))])
    logs = logs - (logs - in_sample).nanmedian(0).values / (2 * _NUM_FOLDS - 1)
    logs = logs[_is_finite(logs)]
    # The network has seen these rows too. They move to the unseen rows' mean, as far as the
    # difference exceeds its standard error.
    if len(held_out) > 1:
        shift = held_out.mean(0) - logs.mean(0)
        noise = logs.var(0) * (1 / len(held_out) + 1 / len(logs))
        logs = logs + shift * (1 - noise / shift.square()).clamp_min(0).nan_to_num(0)
    return torch.cat([held_out, logs])


def _standardised_signals(
    logs: Tensor, wide_inputs: Sequence[int], wide_heads: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The weights and the offsets of signals with a median of 0 and an upper spread of 1."""
    to_cluster, from_centre = torch.eye(logs.shape[1], dtype=logs.dtype).chunk(2)
    # An example of a new class is far from the known ones, for its distance from their centre.
    signals = torch.cat([to_cluster, (to_cluster - from_centre)[list(wide_heads)]])
    low, median, high = (logs @ signals.T).quantile(logs.new_tensor([0.02, 0.5, 0.9]), 0)
    spreads = ((high - median) / 1.28).clamp_min(_MIN_SPREAD)  # A normal's 90% quantile is 1.28.
    signals, offsets = signals / spreads[:, None], -median / spreads
    offsets[len(to_cluster) :] += _HEAD_START
    # In many dimensions no real input lies near a centre, but a blank or a blurred one does.
    too_near = -2 * signals[list(wide_inputs)], (2 * low / spreads + _HEAD_START)[list(wide_inputs)]
    return torch.cat([signals, too_near[0]]), torch.cat([offsets, too_near[1]])


def _in_full_precision(device_type: str) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()
