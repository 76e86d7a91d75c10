"""Writing files whole or not at all, and reading tensors without running code."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from bayesnn.errors import InputError

FORMAT_VERSION = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes `path`'s place once the block has written it without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Strict JSON: a number that is not finite is written as null."""
    finite = json.loads(json.dumps(content), parse_constant=lambda _: None)
    write_text(path, json.dumps(finite, indent=2, ensure_ascii=False) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """Save from any device. Tied tensors are stored under each of their names."""
    layout = torch.contiguous_format
    copies = {k: v.detach().to("cpu", copy=True, memory_format=layout) for k, v in tensors.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(copies, metadata))


def read_tensors(path: Path, fix: str) -> tuple[dict[str, Tensor], Any]:
    """The tensors, on the CPU, and the notes. `fix` tells the user what to do about damage."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version, notes = int(metadata["format_version"]), json.loads(metadata["notes"])
    except FileNotFoundError:
        raise InputError(f"{path} is missing; {fix}") from None
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise InputError(f"{path} is truncated or damaged; {fix}") from None
    require_known_format(path, version)
    return tensors, notes


def require_known_format(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this bayesnn reads up to {FORMAT_VERSION}; "
            "upgrade bayesnn"
        )


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
