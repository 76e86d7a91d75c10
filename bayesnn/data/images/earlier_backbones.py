"""The backbone of a run from before checksums were of files."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from bayesnn.data.images.pretrained import Pretrained
from bayesnn.errors import InputError
from bayesnn.files import checksum


def has_checksum(network: Pretrained, folder: Path, wanted: str) -> bool:
    """That checksum was of two settings files and the loaded weights, in transformers' order."""
    paths = folder / "config.json", folder / "preprocessor_config.json"
    settings = [path.read_text("utf-8") for path in paths if path.is_file()]
    # Without a pooler that the files lack.
    state = {k: v for k, v in network.state_dict().items() if not v.isnan().any()}
    orders = state, _with_norms_last(state)
    return any(checksum(settings, *(state[name] for name in order)) == wanted for order in orders)


def restore_features(network: Pretrained, name: str) -> None:
    """Make it give the features that such a run was trained on."""
    if network.was_masked:
        raise InputError(
            f"this run was trained on random features, as {name} hid patches of each photo; "
            "train again"
        )
    if network.pooling == "mean":
        network.pooling = "first token"
        network.checksum = checksum([network.checksum, network.pooling])  # It keys the cache.


def _with_norms_last(names: Iterable[str]) -> list[str]:
    """The order within each layer of ViT and its kin in transformers 5.3."""
    layers = itertools.groupby(names, lambda name: re.findall(r"\.\d+\.", name))
    return [name for _, layer in layers for name in sorted(layer, key=lambda n: "layernorm_" in n)]
