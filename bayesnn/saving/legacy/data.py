"""What only the estimators and the backbone runs of release 0.1 need."""

import datetime
import itertools
import re
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bayesnn.data.tables.cells import TIME_OF_DAY, as_cells
from bayesnn.data.tables.dates import is_typed_duration, to_durations
from bayesnn.errors import InputError
from bayesnn.files import checksum

if TYPE_CHECKING:
    from bayesnn.data.images.pretrained import Pretrained


class FrameForm:
    """The conversions that an estimator pickled by release 0.1 applies to a frame first."""

    zones: dict[Hashable, datetime.tzinfo | None]
    labels: dict[Hashable, dict[object, str]]

    def apply(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({name: self._column(column) for name, column in frame.items()})

    def _column(self, column: pd.Series) -> pd.Series:
        if labels := self.labels.get(column.name):
            return column.astype(object).replace(labels)
        if isinstance(column.dtype, pd.PeriodDtype):
            return column.astype(object).map(str, na_action="ignore")
        cells, zone = as_cells(column), self.zones[column.name]
        if is_typed_duration(cells) and column.dtype != "category":
            unit = 3600 if cells.dtype == TIME_OF_DAY else 86_400
            return to_durations(cells).dt.total_seconds() / unit
        if zone and getattr(next(iter(column.dropna()), None), "tzinfo", None):
            return pd.to_datetime(column, utc=True).dt.tz_convert(zone)
        return cells


def has_weights_checksum(network: "Pretrained", folder: Path, stored: str) -> bool:
    """Release 0.1 hashed two settings files and the loaded weights, in transformers' order."""
    paths = folder / "config.json", folder / "preprocessor_config.json"
    settings = [path.read_text("utf-8") for path in paths if path.is_file()]
    # A pooler that the files lack is filled with NaN, and was not hashed.
    state = {k: v for k, v in network.state_dict().items() if not v.isnan().any()}
    orders = state, _with_norms_last(state)
    return any(checksum(settings, *(state[name] for name in order)) == stored for order in orders)


def restore_features(network: "Pretrained", name: str) -> None:
    """Make the network give the features that a run of release 0.1 was trained on."""
    if network.was_masked:
        raise InputError(
            f"this run was trained on random features, as {name} hid patches of each photo; "
            "train again"
        )
    if network.pooling == "mean":
        network.pooling = "first token"
        network.checksum = checksum([network.checksum, network.pooling])  # It keys the cache.


def _with_norms_last(names: Iterable[str]) -> list[str]:
    """Reorder the weights within each layer as transformers 5.3 did for ViT and its relatives."""
    layers = itertools.groupby(names, lambda name: re.findall(r"\.\d+\.", name))
    return [name for _, layer in layers for name in sorted(layer, key=lambda n: "layernorm_" in n)]
