"""A pretrained image network from a model hub or a folder. Only JSON and safetensors are read."""

import os
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from bayesnn.data.mnist import is_offline, why_no_download
from bayesnn.errors import InputError

_SETTINGS = "config.json", "preprocessor_config.json"
_FILES = [*_SETTINGS, "model*.safetensors*"]
_EXAMPLE = "timm/resnet18.a1_in1k"


class Pretrained(nn.Module):
    """The network without its classifier, and its own preprocessing."""

    def __init__(self, folder: Path, name: str) -> None:
        super().__init__()
        if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
            raise InputError(
                f"backbone: {name} has no config.json with .safetensors weights, and pickles are "
                f"not loaded; give a model such as {_EXAMPLE}"
            )
        transformers = _transformers()
        safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        try:
            self.processor = transformers.AutoImageProcessor.from_pretrained(folder, **safely)
            self.network, report = transformers.AutoModel.from_pretrained(
                folder,
                use_safetensors=True,
                attn_implementation="eager",  # A config could name a kernel to download.
                dtype="float32",
                output_loading_info=True,
                **safely,
            )
            self.network = getattr(self.network, "vision_model", self.network)
            # A pooler that the file lacks is random, and would differ at each loading.
            missing = set(report["missing_keys"])
            if any(key.startswith("pooler.") for key in missing):
                self.network.pooler = None
            sizes = (300, 200), (200, 400)
            self(torch.stack([self.prepare(Image.new("RGB", size)) for size in sizes]))
        except Exception as error:  # Its loaders raise every kind.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            raise InputError(
                f"backbone: {name} is no image network of one input size that loads without its "
                f"own code ({cause}); give one such as {_EXAMPLE}"
            ) from None
        if lacking := sorted(key for key in missing if not key.startswith("pooler.")):
            raise InputError(f"backbone: {name} has no weights for {lacking[0]}; give a whole one")

    def prepare(self, photo: Image.Image) -> Tensor:
        return self.processor(images=[photo], return_tensors="pt")["pixel_values"][0]

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.network(pixel_values=pixels.contiguous(memory_format=torch.channels_last))
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def locate(name: str, revision: str | None) -> tuple[Path, str | None]:
    """The model's folder, and its revision if it is from the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve(), None
    if os.path.isabs(folder) or name.startswith("."):
        raise InputError(f"backbone: there is no folder {name}; give its place with --backbone")
    _transformers()
    from huggingface_hub import snapshot_download

    try:
        found = snapshot_download(
            name, revision=revision, allow_patterns=_FILES, local_files_only=is_offline()
        )
    except Exception:  # Which kind depends on the hub's HTTP client.
        raise InputError(
            f"backbone: {name} is no folder, and {why_no_download()}; check the name and the "
            f"network, or run `hf download {name} --local-dir FOLDER` elsewhere and give that"
        ) from None
    return Path(found), Path(found).name


def settings_in(folder: Path) -> list[Path]:
    return [path for name in _SETTINGS if (path := folder / name).is_file()]


def _transformers() -> Any:
    try:
        import timm  # noqa: F401
        import transformers
    except ImportError:
        raise InputError(
            "a backbone needs two more packages; run: pip install timm 'transformers>=5.3'"
        ) from None
    # It would list the classifier's weights as unused.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
