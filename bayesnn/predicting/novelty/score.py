"""`Novelty`: a score for each example, from the pass that predicts it."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.likelihoods.targets import values_of
from bayesnn.predicting.novelty.features import Run, Tap, find_taps, reading
from bayesnn.predicting.novelty.padding import Padding
from bayesnn.sampling.calls import Inputs, device_of

_MAX_ROWS, _MAX_RANK, _MAX_SCORE = 4096, 64, 1e6


class Novelty(nn.Module):
    """What the inputs of a model's layers look like on the training data."""

    centre: Tensor
    weights: Tensor
    axes: Tensor
    threshold: Tensor

    def __init__(self, taps: Sequence[Tap], width: int, rank: int) -> None:
        super().__init__()
        self.taps = list(taps)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("weights", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, rank))
        self.register_buffer("threshold", torch.zeros(()))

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
        """None if the model has no layer to read, or there are too few rows."""
        taps = find_taps(
            model, run, [(x, len(values_of(y))) for x, y in itertools.islice(train, 2)]
        )
        if not taps:
            return None

        def features_of(batches: Iterable[Inputs]) -> Tensor:
            parts: list[Tensor] = []
            for inputs in batches:
                with reading(model, taps) as features:
                    run(inputs)
                parts.append(torch.cat([features[tap.layer] for tap in taps], 1).cpu())
                if sum(map(len, parts)) >= _MAX_ROWS:
                    break
            return torch.cat(parts)[:_MAX_ROWS]

        rows = features_of(inputs for inputs, _ in train)
        centre, stds = rows.mean(0), rows.std(0)
        scale = 1 / (stds + 0.1 * stds.mean())
        rank = max(1, min(_MAX_RANK, len(rows) // 10, rows.shape[1] // 2))
        scaled = (rows - centre) * scale
        variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(rows))
        rest = variances[:-rank].mean().clamp_min(1e-3)
        novelty = cls(taps, rows.shape[1], rank)
        novelty.centre, novelty.weights = centre, scale / rest.sqrt()
        novelty.axes = axes[:, -rank:] * (1 - rest / variances[-rank:].clamp_min(rest)).sqrt()
        scores = novelty(features_of(val))
        novelty.weights /= scores.median().sqrt()
        novelty.threshold = scores.quantile(0.95) / scores.median()
        return novelty.to(device_of(model))

    def forward(self, features: Tensor) -> Tensor:
        offsets = (features - self.centre) * self.weights
        scores = offsets.square().sum(1) - (offsets @ self.axes).square().sum(1)
        return scores.nan_to_num(math.inf).clamp(0, _MAX_SCORE)

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[Callable[[], Tensor]]:
        """After a pass of `model` inside, call the result for each example's score."""
        with reading(model, self.taps) as features:
            yield lambda: self(torch.cat([features[tap.layer] for tap in self.taps], 1))

    def description(self) -> dict[str, Any]:
        """All but its tensors, as JSON values."""
        taps = [[tap.layer, tap.example_dim, list(map(list, tap.paddings))] for tap in self.taps]
        return {"taps": taps, "shape": list(self.axes.shape)}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Novelty":
        """One that is ready for `load_state_dict`."""
        taps = [
            Tap(layer, dim, tuple(Padding(*each) for each in paddings))
            for layer, dim, paddings in description["taps"]
        ]
        return cls(taps, *description["shape"])
