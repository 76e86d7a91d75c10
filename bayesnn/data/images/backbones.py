"""Frozen networks that turn photos into features, and the record of the one that a run used.

Every schema imports this module, so Pillow and the networks are imported only when they are used.
"""

import hashlib
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bayesnn.errors import InputError
from bayesnn.records import VersionedRecord

if TYPE_CHECKING:
    from PIL import Image

    from bayesnn.data.images.pretrained import Pretrained

WAVELETS = "wavelets"
_VALUES_AT_ONCE, _PHOTOS_AT_ONCE = 2**20, 128


class Backbone(VersionedRecord):
    """Names a backbone: a model hub's name with its `revision`, a folder, or `wavelets`."""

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
    """A loaded backbone. If `wanted` has a checksum, the files must still match it."""

    def __init__(self, wanted: Backbone, device: torch.device | str = "cpu") -> None:
        from PIL import Image

        from bayesnn.data.images.wavelets import Wavelets

        self.network: Pretrained | Wavelets
        if wanted.is_pretrained:
            self.network, self.backbone = _open_pretrained(wanted)
        else:
            self.network, self.backbone = Wavelets(), Backbone(name=WAVELETS)
        self.network.eval().requires_grad_(False)
        blank = self.network.prepare(Image.new("RGB", (64, 64)))
        self.width = self.network(blank[None]).shape[1]
        self.least_side = 2 * max(blank.shape[1:])  # Large photos are decoded at this size.
        self._batch_size = min(max(_VALUES_AT_ONCE // blank.numel(), 1), _PHOTOS_AT_ONCE)
        self._device = device
        self.network.to(device)

    def features(self, photos: Iterable["Image.Image"], max_count: int) -> Tensor:
        """A row of features for each RGB photo. Only one batch of photos is held at a time."""
        features, count = torch.empty(max_count, self.width, dtype=torch.float32), 0
        first_row_of: dict[bytes, int] = {}
        prepared = map(self.network.prepare, photos)
        while batch := list(itertools.islice(prepared, self._batch_size)):
            rows = self.network(torch.stack(batch).to(self._device)).cpu()
            for pixels, row in zip(batch, rows, strict=True):
                # Copies get identical features. Rounding varies by batch, and would hide them.
                digest = hashlib.blake2b(pixels.numpy().tobytes(), digest_size=16).digest()
                first = first_row_of.setdefault(digest, count)
                features[count] = row if first == count else features[first]
                count += 1
        if not features[:count].isfinite().all():
            raise InputError(f"backbone: {self.backbone} gives NaN; use another")
        return features[:count]


def _open_pretrained(wanted: Backbone) -> tuple["Pretrained", Backbone]:
    from bayesnn.data.images import pretrained

    folder, revision = pretrained.locate(wanted.name, wanted.revision)
    network = pretrained.Pretrained(folder, wanted.name)
    if wanted.checksum and wanted.checksum != network.checksum:
        from bayesnn.saving.legacy import data as legacy

        if not legacy.has_weights_checksum(network, folder, wanted.checksum):
            raise _not_the_same(wanted)
        legacy.restore_features(network, wanted.name)
    name = wanted.name if revision else str(folder)
    return network, Backbone(name=name, revision=revision, checksum=network.checksum)


def _not_the_same(wanted: Backbone) -> InputError:
    return InputError(
        f"{wanted.name} is not the backbone that this run was trained on; give that one with "
        "--backbone (a run of an earlier bayesnn may also need the transformers that it had)"
    )
