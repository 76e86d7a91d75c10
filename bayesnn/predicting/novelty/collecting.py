"""The features of a sample of the data, as one matrix on the CPU."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.likelihoods.targets import values_of
from bayesnn.predicting.novelty.features import Run, Tap, reading
from bayesnn.sampling.calls import Inputs

_ROWS_PER_CLASS, _MAX_VALUES = 10, 2**26


class Collected(NamedTuple):
    """Each layer's features by batch, for the layers that every batch reached; and any labels."""

    layers: dict[str, list[Tensor]]
    labels: Tensor | None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        run: Run,
        taps: Sequence[Tap],
        batches: Iterable[tuple[Inputs, Any]],
        num_rows: int,
        has_classes: bool = False,
    ) -> "Collected":
        """About `num_rows` rows: more for many classes, and fewer if they exceed 256 MiB."""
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
            rows += size
            if rows >= max(num_rows, _ROWS_PER_CLASS * len(classes)) or values >= _MAX_VALUES:
                break
        return cls(layers, torch.cat(labels) if has_classes and labels else None)

    def side_by_side(self, taps: Sequence[Tap], widths: Sequence[int]) -> Tensor:
        """These layers' features, which leave `layers` one by one, to save memory."""
        count = sum(map(len, self.layers[taps[0].layer]))
        rows = torch.empty(count, sum(widths), dtype=torch.float32)
        for tap, columns in zip(taps, rows.split(list(widths), 1), strict=True):
            if parts := self.layers.pop(tap.layer):
                columns[:] = torch.cat(parts)
        return rows


def _is_label_each(target: object, size: int) -> bool:
    if not isinstance(target, Tensor) or target.numel() != size:
        return False
    return not target.is_floating_point() or bool((target == target.round()).all())
