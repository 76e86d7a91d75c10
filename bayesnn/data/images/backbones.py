"""Frozen networks that turn photos into features, and how a run names the one that it used."""

import hashlib
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bayesnn.errors import InputError
from bayesnn.records import VersionedRecord

if TYPE_CHECKING:
    from PIL import Image

WAVELETS = "wavelets"
_VALUES_AT_ONCE, _PHOTOS_AT_ONCE = 2**20, 128


class Backbone(VersionedRecord):
    """A hub's name with its `revision`, a folder, or `wavelets`."""

    name: str
    revision: str | None = None
    checksum: str | None = None  # Of the files of its weights and its preprocessing.

    @property
    def is_pretrained(self) -> bool:
        return self.name != WAVELETS

    def moved_to(self, name: str) -> "Backbone":
        moved = self.model_copy(update={"name": name})
        if moved.is_pretrained != self.is_pretrained:
            raise _not_the_same(moved)
        return moved

    def __str__(self) -> str:
        return f"{self.name} at {self.revision[:7]}" if self.revision else self.name


class Extractor:
    """A loaded backbone. One with a checksum must still have it."""

    def __init__(self, wanted: Backbone, device: torch.device | str = "cpu") -> None:
        from PIL import Image

        from bayesnn.data.images.wavelets import Wavelets

        self.network: Any
        if wanted.is_pretrained:
            self.network, self.backbone = _open_pretrained(wanted)
        else:
            self.network, self.backbone = Wavelets(), Backbone(name=WAVELETS)
        self.network.eval().requires_grad_(False)
        blank = self.network.prepare(Image.new("RGB", (64, 64)))
        self.width = self.network(blank[None]).shape[1]
        self.least_side = 2 * max(blank.shape[1:])  # To decode a large photo at.
        self._batch_size = min(max(_VALUES_AT_ONCE // blank.numel(), 1), _PHOTOS_AT_ONCE)
        self._device = device
        self.network.to(device)

    def features(self, photos: Iterable["Image.Image"], most: int) -> Tensor:
        """A row for each of at most `most` RGB photos, of which only a batch is held at a time."""
        features, count = torch.empty(most, self.width, dtype=torch.float32), 0
        firsts: dict[bytes, int] = {}
        prepared = map(self.network.prepare, photos)
        while batch := list(itertools.islice(prepared, self._batch_size)):
            rows = self.network(torch.stack(batch).to(self._device)).cpu()
            for pixels, row in zip(batch, rows, strict=True):
                # Rounding depends on the batch, and would hide a copy from a certificate.
                digest = hashlib.blake2b(pixels.numpy().tobytes(), digest_size=16).digest()
                first = firsts.setdefault(digest, count)
                features[count] = row if first == count else features[first]
                count += 1
        if not features[:count].isfinite().all():
            raise InputError(f"backbone: {self.backbone} gives NaN; use another")
        return features[:count]


def _open_pretrained(wanted: Backbone) -> tuple[Any, Backbone]:
    from bayesnn.data.images import earlier_backbones, pretrained

    folder, revision = pretrained.locate(wanted.name, wanted.revision)
    network = pretrained.Pretrained(folder, wanted.name)
    if wanted.checksum and wanted.checksum != network.checksum:
        if not earlier_backbones.has_checksum(network, folder, wanted.checksum):
            raise _not_the_same(wanted)
        earlier_backbones.restore_features(network, wanted.name)
    name = wanted.name if revision else str(folder)
    return network, Backbone(name=name, revision=revision, checksum=network.checksum)


def _not_the_same(wanted: Backbone) -> InputError:
    return InputError(
        f"{wanted.name} is not the backbone that this run was trained on; give that one with "
        "--backbone (a run of an earlier bayesnn may also need the transformers that it had)"
    )
