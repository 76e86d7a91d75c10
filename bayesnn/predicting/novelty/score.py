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
from bayesnn.predicting.novelty.collecting import Collected
from bayesnn.predicting.novelty.distances import Distances, Float32Module, full_precision
from bayesnn.predicting.novelty.features import Features, Run, Tap, find_taps, reading
from bayesnn.predicting.novelty.padding import Padding
from bayesnn.predicting.novelty.widening import widening_start
from bayesnn.sampling.calls import Inputs, device_of

FALSE_ALARMS, THRESHOLD = 0.05, 2.0
_MAX_SCORE = 1e6  # That of an input that is not finite.
_MAX_VALUES = 2**26  # The training rows' features may take 256 MiB.
# With this many held-out rows, the share of false alarms has a standard error of 0.5%.
_MIN_HELD_OUT = 2000
_PROBED_BATCHES, _NUM_FOLDS, _ROWS_AT_ONCE = 3, 5, 512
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
        signals, offsets: the affine map from the log distances to what the soft maximum joins.
        widens_from: the score above which a prediction should get wider.
        slope: the score's rise with that maximum, from 1 at 0. Below that it decays to 0.
    """

    signals: Tensor
    offsets: Tensor
    slope: Tensor
    widens_from: Tensor

    def __init__(self, taps: Sequence[Tap], distances: Distances, num_signals: int) -> None:
        super().__init__()
        self.taps, self.distances = list(taps), distances
        self._add_buffers(signals=(num_signals, 2 * len(taps)), offsets=(num_signals,))
        self._add_buffers(slope=(), widens_from=())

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
            train: batches of inputs and targets, of which the first few are read twice. About 4,000
                rows are enough, or ten for each class if that is more.
            val: batches of inputs that it was not trained on. There may be few, or none.
            has_classes: whether the targets are labels.
        """
        probed = itertools.islice(train, _PROBED_BATCHES)
        networks = find_taps(model, run, [(x, len(values_of(y))) for x, y in probed])
        taps = [tap for network in networks for tap in network]
        seen = Collected.of(model, run, taps, train, _MAX_VALUES, has_classes)
        unlabelled = ((inputs, None) for inputs in val)
        unseen = Collected.of(model, run, taps, unlabelled, _MAX_VALUES // 2)
        if not len(unseen.rows):
            unseen = seen._replace(rows=seen.rows[:0])
        networks = [
            [tap for tap in network if tap.layer in seen.columns and tap.layer in unseen.columns]
            for network in networks
        ]
        if not any(networks):
            return None
        with cpu_by_default(), full_precision(torch.device("cpu")):
            novelty = cls._from_features(list(filter(None, networks)), seen, unseen, has_classes)
        return None if novelty is None else novelty.to(device_of(model))

    @classmethod
    def _from_features(
        cls, networks: list[list[Tap]], seen: Collected, unseen: Collected, has_classes: bool
    ) -> "Novelty | None":
        taps = [tap for network in networks for tap in network]
        widths = [seen.columns[tap.layer].stop - seen.columns[tap.layer].start for tap in taps]
        rows, labels = seen.of_layers(taps), seen.labels
        if not (is_finite := _is_finite(rows)).all():
            rows, labels = rows[is_finite], None if labels is None else labels[is_finite]
        if len(rows) < 2 * MIN_AVERAGED:
            return None
        firsts, lasts = ([taps.index(network[end]) for network in networks] for end in (0, -1))
        is_damped = [
            w >= (_WIDE if i in firsts else _MIN_DAMPED_WIDTH) for i, w in enumerate(widths)
        ]
        sizes = Sizes.of(len(rows), max(widths))

        def fitted(kept: Tensor | slice) -> Distances:
            of_kept = None if labels is None else labels[kept]
            return Distances.fit(rows[kept], of_kept, widths, is_damped, sizes)

        # An example of a new class is far from the known ones, for its distance from their centre.
        to_cluster, from_centre = torch.eye(2 * len(taps), dtype=rows.dtype).chunk(2)
        wide_heads = [index for index in lasts if widths[index] >= _WIDE and has_classes]
        signals = torch.cat([to_cluster, (to_cluster - from_centre)[wide_heads]])
        distances = fitted(slice(None))
        values = _held_out(signals, distances, unseen.of_layers(taps), rows, fitted)
        wide_inputs = [index for index in firsts if widths[index] >= _WIDE]
        standardising, offsets = _standardising(values, len(taps), wide_inputs)
        typical, gap = _typical_and_gap(F.linear(values, standardising, offsets).logsumexp(1))
        novelty = cls(taps, distances, len(offsets))
        novelty.signals[:], novelty.offsets[:] = standardising @ signals, offsets - typical
        novelty.slope.fill_((THRESHOLD - 1) / gap)
        novelty.widens_from.fill_(widening_start(seen.class_counts, THRESHOLD))
        return novelty

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[Callable[[], Tensor]]:
        """After a pass of `model` inside, call the result for each example's score."""
        with reading(model, self.taps) as features:
            yield lambda: self._scores(features)

    def _scores(self, features: Features) -> Tensor:
        parts, missing = [], []
        for index, (tap, width) in enumerate(zip(self.taps, self.distances.widths, strict=True)):
            if sum(part.shape[1] for part in features.get(tap.layer, ())) == width:
                parts.append(features[tap.layer])
            else:  # This pass took another branch.
                missing.append(index)
        if not parts:
            raise InputError(
                "the model called none of the layers that its novelty score reads; give a single "
                "example as x[None], or calibrate it again with train_data like these inputs"
            )
        first, signals, offsets = parts[0][0], self.signals, self.offsets
        for index in missing:
            parts.insert(index, [first.new_zeros(first.shape[0], self.distances.widths[index])])
            offsets = offsets.masked_fill(signals[:, index] != 0, -math.inf)
        with full_precision(first.device):
            logs = self.distances(torch.cat([part for each in parts for part in each], 1))
            if logs.dtype != signals.dtype:
                signals, offsets = signals.to(logs.dtype), offsets.to(logs.dtype)
            joined = F.linear(logs, signals, offsets).logsumexp(1)
        # ONNX Runtime's maxima may drop a NaN, and its sums do not.
        return (F.elu(joined * self.slope) + 1).where(logs.sum(1) < math.inf, _MAX_SCORE)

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


def _is_finite(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).isfinite()


def _held_out(
    signals: Tensor,
    distances: Distances,
    unseen: Tensor,
    rows: Tensor,
    fitted: Callable[[Tensor], Distances],
) -> Tensor:
    """The unseen rows' signals, and if they are few, those of the training rows out of fold."""

    def values_by(distances: Distances, rows: Tensor) -> Tensor:
        return torch.cat([distances(chunk) for chunk in rows.split(_ROWS_AT_ONCE)]) @ signals.T

    values = values_by(distances, unseen)
    values = values[_is_finite(values)]
    folds, in_sample = torch.arange(len(rows)) % _NUM_FOLDS, []
    out_of_fold: list[Tensor] = []
    for fold in range(_NUM_FOLDS):
        if len(values) + sum(map(len, out_of_fold)) < _MIN_HELD_OUT:
            out_of_fold.append(values_by(fitted(folds != fold), rows[folds == fold]))
            in_sample.append(values_by(distances, rows[folds == fold]))
    if not out_of_fold:
        return values
    # A fold's clusters have fewer rows, and so fit worse. The gap to the distances in sample shows
    # by how much (Burman 1989).
    more = torch.cat(out_of_fold)
    more = more - (more - torch.cat(in_sample)) / (2 * _NUM_FOLDS - 1)
    more = more[_is_finite(more)]
    # The network has seen these rows too, so they take on the unseen rows' mean and spread.
    if len(values):
        (spread, centre), error = torch.std_mean(more, 0), (1 / len(values) + 1 / len(more)) ** 0.5
        stretch = _if_clear((values.std(0, correction=0) / spread).log(), error).exp()
        stretch = stretch.clamp_min(1.0)  # A few rows that are alike show no narrower spread.
        shift = _if_clear(values.mean(0) - centre, error * spread * stretch)
        more = centre + shift + (more - centre) * stretch
    return torch.cat([values, more])


def _if_clear(change: Tensor, error: Tensor | float) -> Tensor:
    """0 within three standard errors, as a change by chance does more harm than a small bias."""
    return (change * (1 - (3 * error / change) ** 4).clamp_min(0)).nan_to_num(0, 0, 0)


def _standardising(
    values: Tensor, num_layers: int, wide_inputs: list[int]
) -> tuple[Tensor, Tensor]:
    """An affine map that gives each signal a median of 0, and a spread of 1 above that."""
    low, median, high = values.quantile(values.new_tensor([0.02, 0.5, 0.9]), 0)
    spreads = ((high - median) / 1.28).clamp_min(_MIN_SPREAD)  # A normal's 90% quantile is 1.28.
    weights, offsets = spreads.reciprocal().diag(), -median / spreads
    offsets[num_layers:] += _HEAD_START
    # In many dimensions no real input lies near a centre, but a blank or a blurred one does.
    too_near = -2 * weights[wide_inputs], (2 * low / spreads + _HEAD_START)[wide_inputs]
    return torch.cat([weights, too_near[0]]), torch.cat([offsets, too_near[1]])


def _typical_and_gap(joined: Tensor) -> tuple[Tensor, Tensor]:
    """The median, and how far above it the false alarms begin."""
    # A new row exceeds the k-th of n with a chance of 1 − k / (n + 1).
    level = min(((1 - FALSE_ALARMS) * (len(joined) + 1) - 1) / (len(joined) - 1), 1)
    typical = joined.quantile(0.5)
    return typical, (joined.quantile(level) + _TIE - typical).clamp_min(_MIN_GAP)
