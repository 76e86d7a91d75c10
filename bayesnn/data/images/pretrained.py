"""A pretrained image network from a model hub or a folder. Only JSON and safetensors are read."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bayesnn.data.mnist import is_offline, why_no_download
from bayesnn.errors import InputError
from bayesnn.files import checksum, file_checksum

_SETTINGS = "config.json", "preprocessor_config.json", "processor_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FILES = [*_SETTINGS, "model*.safetensors*"]
_CLASS_TOKENS = "cls_token", "class_embedding"
_EXAMPLE = "timm/resnet18.a1_in1k"


class Pretrained(nn.Module):
    """The network without its classifier, and its own preprocessing.

    Attributes:
        checksum: of the files that it was read from.
        pooling: what the features are: the output of the network's "pooler", or else its
            "first token" if that is a class token, or else the "mean" over positions.
        was_masked: whether its config hides random patches, which are all shown here.
    """

    def __init__(self, folder: Path, name: str) -> None:
        super().__init__()
        _require_whole_model(folder, name)
        transformers = _transformers()
        try:
            self.checksum = _checksum_of(folder)
            with _silenced(transformers):
                missing = self._load(transformers, folder)
                output = self._output(self._trial_batch())
            self.pooling = self._best_pooling(output)
            first, second = self._pooled(output), self(self._trial_batch())
        except Exception as error:  # transformers raises errors of every type.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            has_code = b'"auto_map"' in (folder / "config.json").read_bytes()
            raise InputError(
                f"backbone: {name} is no image network of one input size that loads"
                f"{' without its own code' * has_code} ({cause}); give one such as {_EXAMPLE}"
            ) from None
        if not first.isfinite().all():
            fault = f"has no weights for {missing[0]}" if missing else "gives NaN"
        elif not torch.equal(first, second):
            fault = "gives other features each time that it sees a photo"
        elif torch.equal(first[0], first[1]):
            fault = "gives the same features for different photos"
        else:
            return
        raise InputError(f"backbone: {name} {fault}; give another, such as {_EXAMPLE}")

    def prepare(self, photo: Image.Image) -> Tensor:
        photo = photo.convert("L") if self._is_grey else photo
        return self.processor(images=[photo], return_tensors="pt")["pixel_values"][0]

    def forward(self, pixels: Tensor) -> Tensor:
        return self._pooled(self._output(pixels))

    def _pooled(self, output: Any) -> Tensor:
        if self.pooling == "pooler":
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        if self.pooling == "first token":
            return hidden[:, 0]
        # A feature map has its channels first, except in a few networks such as SAM 2.
        if hidden.ndim == 4 and not hidden.shape[1] == hidden.shape[2] != hidden.shape[3]:
            hidden = hidden.movedim(1, -1)
        return hidden.flatten(1, -2).mean(1)

    def _load(self, transformers: ModuleType, folder: Path) -> list[str]:
        """Load the network, and return the names of the missing weights, with a pooler's last."""
        safe_options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        config = transformers.AutoConfig.from_pretrained(folder, **safe_options)
        if timm_arguments := getattr(config, "model_args", None):
            timm_arguments.pop("num_classes", None)  # transformers passes its own, of 0.
        channels = (timm_arguments or {}).get("in_chans", getattr(config, "num_channels", 3))
        self._is_grey = channels == 1
        self._is_mae = config.model_type == "vit_mae"
        self.was_masked = self._is_mae and config.mask_ratio > 0
        if self._is_mae:
            config.mask_ratio = 0.0
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder, **safe_options)
        network, report = transformers.AutoModel.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            attn_implementation="eager",  # A config could name a kernel to download.
            dtype="float32",
            output_loading_info=True,
            **safe_options,
        )
        self.network = getattr(network, "vision_model", network).requires_grad_(False)
        # Missing weights would be random. As NaN, they show in any output that depends on them.
        state = network.state_dict()
        missing = [name for name in report["missing_keys"] if "num_batches_tracked" not in name]
        for name in missing:
            if not state[name].is_floating_point():
                raise InputError(f"its files lack {name}")
            state[name].fill_(math.nan)
        return sorted(missing, key=lambda name: ("pooler." in name, name))

    def _best_pooling(self, output: Any) -> str:
        pooled = getattr(output, "pooler_output", None)
        if pooled is not None and pooled.isfinite().all():
            return "pooler"
        has_token = any(name.endswith(_CLASS_TOKENS) for name in self.network.state_dict())
        return "first token" if has_token and output.last_hidden_state.ndim == 3 else "mean"

    def _output(self, pixels: Tensor) -> Any:
        inputs = {"pixel_values": pixels.contiguous(memory_format=torch.channels_last)}
        if self._is_mae:  # It shuffles the patches at random unless `noise` orders them.
            count = self.network.embeddings.patch_embeddings.num_patches
            inputs["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        return self.network(**inputs)

    def _trial_batch(self) -> Tensor:
        """Two photos of different shapes and colours."""
        colours = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
        photos = map(Image.Image.resize, map(Image.fromarray, colours), [(300, 200), (200, 400)])
        return torch.stack([self.prepare(photo) for photo in photos])


def locate(name: str, revision: str | None) -> tuple[Path, str | None]:
    """The model's folder, and its revision if it is from the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve(), None
    if os.path.isabs(folder) or name.startswith("."):
        raise InputError(f"backbone: there is no folder {name}; give its place with --backbone")
    transformers = _transformers()
    from huggingface_hub import snapshot_download

    try:
        with _silenced(transformers):
            snapshot = snapshot_download(
                name, revision=revision, allow_patterns=_FILES, local_files_only=is_offline()
            )
    except Exception as error:  # The type depends on the hub's HTTP client.
        if revision and hasattr(error, "snapshot_path"):  # Incomplete; the checksum decides.
            return Path(error.snapshot_path), revision
        raise InputError(
            f"backbone: {name} is no folder, and {why_no_download()}; check the name and the "
            f"network, or run `hf download {name} --local-dir FOLDER` elsewhere and give that"
        ) from None
    return Path(snapshot), Path(snapshot).name


def _require_whole_model(folder: Path, name: str) -> None:
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise InputError(
            f"backbone: {name} has no config.json with .safetensors weights, and pickles are "
            f"not loaded; give a model such as {_EXAMPLE}"
        )
    if (folder / "adapter_config.json").exists():  # It can point to other weights.
        raise InputError(
            f"backbone: {name} holds a peft adapter; save merge_and_unload() in a new folder"
        )


def _checksum_of(folder: Path) -> str:
    """Hash only the files that transformers reads, since a download may or may not hold others."""

    def parsed(name: str) -> Any:  # Git may change a text file's line endings.
        return json.loads((folder / name).read_bytes())

    settings = {name: parsed(name) for name in _SETTINGS if (folder / name).is_file()}
    is_sharded = (folder / _INDEX).is_file() and not (folder / _WEIGHTS).is_file()
    main = parsed("config.json").get("transformers_weights") or (_INDEX if is_sharded else _WEIGHTS)
    weights = set(parsed(main)["weight_map"].values()) if main.endswith(".json") else {main}
    if pickles := [name for name in weights if not name.endswith(".safetensors")]:
        raise InputError(f"{pickles[0]} is not safetensors")
    return checksum([settings, {name: file_checksum(folder / name) for name in weights}])


def _transformers() -> ModuleType:
    try:
        import timm  # noqa: F401
        import transformers
    except ImportError:
        raise InputError(
            "a backbone needs two more packages; run: pip install timm 'transformers>=5.3'"
        ) from None
    return transformers


@contextmanager
def _silenced(transformers: ModuleType) -> Iterator[None]:
    """Hide its progress bars and its list of the classifier's unused weights, in this block."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
