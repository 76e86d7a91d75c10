"""The features of a sample of the data, as one matrix on the CPU."""

import collections
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.likelihoods.targets import values_of
from bayesnn.predicting.novelty.features import Run, Tap, reading
from bayesnn.sampling.calls import Inputs

_MAX_ROWS = 20_000


class Collected(NamedTuple):
    """Some examples' features.

    Attributes:
        rows: the layers' features, side by side.
        columns: where each layer's lie, for the layers that every batch reached.
        labels: each row's class, if it has one.
        class_counts: how often each class occurs, in maps of labels too.
    """

    rows: Tensor
    columns: dict[str, slice]
    labels: Tensor | None
    class_counts: list[int]

    @classmethod
    def of(
        cls,
        model: nn.Module,
        run: Run,
        taps: Sequence[Tap],
        batches: Iterable[tuple[Inputs, Any]],
        max_values: int,
        has_classes: bool = False,
    ) -> "Collected":
        """All the rows, or a random sample that fits `max_values`, as they may be sorted."""
        rows, count = torch.empty(0, 0, dtype=torch.float32, device="cpu"), 0
        labels = torch.empty(_MAX_ROWS, dtype=torch.int64, device="cpu")
        columns: dict[str, slice] = {}
        generator, has_label_each = random.Random(0), has_classes
        counts: collections.Counter[int] = collections.Counter()
        for inputs, target in batches if taps else ():
            with reading(model, taps) as features:
                run(inputs)
            layers = {t.layer: torch.cat(features[t.layer], 1) for t in taps if t.layer in features}
            if not layers:
                continue
            if not count:  # Joining the batches at the end would take twice the memory.
                columns, width = _columns_of(layers)
                rows = rows.new_empty(min(_MAX_ROWS, max_values // width), width)
            columns = {layer: span for layer, span in columns.items() if layer in layers}
            size = len(next(iter(layers.values())))
            slots, kept = _reservoir_slots(count, size, len(rows), generator)
            for layer, span in columns.items():
                rows[slots, span] = layers[layer].cpu()[kept].float()
            # A map of labels, or soft ones, start no clusters.
            if has_label_each := has_label_each and _is_label_each(values_of(target), size):
                labels[slots] = values_of(target).flatten().cpu()[kept].long()
            if has_classes:
                counts.update(_class_counts(values_of(target)))
            if (count := count + size) >= _MAX_ROWS:
                break
        count = min(count, len(rows))
        return cls(
            rows[:count], columns, labels[:count] if has_label_each else None, [*counts.values()]
        )

    def of_layers(self, taps: Sequence[Tap]) -> Tensor:
        spans = [self.columns[tap.layer] for tap in taps]
        if sum(span.stop - span.start for span in spans) == self.rows.shape[1]:
            return self.rows
        return torch.cat([self.rows[:, span] for span in spans], 1)


def _reservoir_slots(
    count: int, size: int, capacity: int, generator: random.Random
) -> tuple[Tensor, Tensor]:
    """Where some of the next `size` rows go, and which they are, after `count` rows have come."""
    slots = {
        index if index < capacity else generator.randrange(index + 1): index - count
        for index in range(count, count + size)
    }
    pairs = [pair for pair in slots.items() if pair[0] < capacity]
    slots_and_rows = torch.tensor(pairs, dtype=torch.int64, device="cpu").reshape(-1, 2)
    return slots_and_rows[:, 0], slots_and_rows[:, 1]


def _columns_of(layers: dict[str, Tensor]) -> tuple[dict[str, slice], int]:
    columns, width = {}, 0
    for layer, features in layers.items():
        columns[layer] = slice(width, width + features.shape[1])
        width += features.shape[1]
    return columns, width


def _class_counts(target: object) -> dict[int, int]:
    """A probability counts as a 0 or a 1, and an ignored label is negative."""
    if not isinstance(target, Tensor):
        return {}
    labels = target.cpu().float().round()
    classes, counts = labels[labels >= 0].long().unique(return_counts=True)
    return dict(zip(classes.tolist(), counts.tolist(), strict=True))


def _is_label_each(target: object, size: int) -> bool:
    if not isinstance(target, Tensor) or target.numel() != size:
        return False
    return not target.is_floating_point() or bool((target == target.round()).all())
