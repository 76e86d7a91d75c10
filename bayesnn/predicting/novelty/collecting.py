"""The features of a sample of the data, as one matrix on the CPU."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.likelihoods.targets import values_of
from bayesnn.predicting.novelty.features import Run, Tap, reading
from bayesnn.sampling.calls import Inputs

_ROWS_PER_CLASS, _MAX_ROWS = 10, 20_000


class Collected(NamedTuple):
    """Some examples' features.

    Attributes:
        rows: the layers' features, side by side.
        columns: where each layer's lie, for the layers that every batch reached.
        labels: each row's class, if it has one.
    """

    rows: Tensor
    columns: dict[str, slice]
    labels: Tensor | None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        run: Run,
        taps: Sequence[Tap],
        batches: Iterable[tuple[Inputs, Any]],
        num_rows: int,
        max_values: int,
        has_classes: bool = False,
    ) -> "Collected":
        """`num_rows` rows, or more for many classes, as far as they fit into `max_values`."""
        rows, count = torch.empty(0, 0, dtype=torch.float32, device="cpu"), 0
        columns: dict[str, slice] = {}
        labels, classes = [], set()
        for inputs, target in batches if taps else ():
            with reading(model, taps) as features:
                run(inputs)
            if not features:
                continue
            layers = {t.layer: torch.cat(features[t.layer], 1) for t in taps if t.layer in features}
            if not count:  # Joining the batches at the end would take twice the memory.
                columns, width = _columns_of(layers)
                most = _MAX_ROWS if has_classes else num_rows
                rows = rows.new_empty(min(most, max_values // width), width)
            columns = {layer: span for layer, span in columns.items() if layer in layers}
            size = len(next(iter(layers.values())))
            for layer, span in columns.items():
                rows[count : count + size, span] = layers[layer][: len(rows) - count].cpu()
            # A map of labels, or soft ones, start no clusters.
            if has_classes := has_classes and _is_label_each(values_of(target), size):
                labels.append(values_of(target).flatten().cpu().long())
                classes.update(labels[-1].tolist())
            count = min(count + size, len(rows))
            if count >= min(max(num_rows, _ROWS_PER_CLASS * len(classes)), len(rows)):
                break
        return cls(rows[:count], columns, torch.cat(labels)[:count] if count and has_classes else None)

    def of_layers(self, taps: Sequence[Tap]) -> Tensor:
        spans = [self.columns[tap.layer] for tap in taps]
        if sum(span.stop - span.start for span in spans) == self.rows.shape[1]:
            return self.rows
        return torch.cat([self.rows[:, span] for span in spans], 1)


def _columns_of(layers: dict[str, Tensor]) -> tuple[dict[str, slice], int]:
    columns, width = {}, 0
    for layer, features in layers.items():
        columns[layer] = slice(width, width + features.shape[1])
        width += features.shape[1]
    return columns, width


def _is_label_each(target: object, size: int) -> bool:
    if not isinstance(target, Tensor) or target.numel() != size:
        return False
    return not target.is_floating_point() or bool((target == target.round()).all())
