"""Runs of format 1 have no manifest, so their files are recognised by how they begin."""

import base64
import json
import os
import re
import shutil
from pathlib import Path

from bayesnn.files import MODEL_MARKER, TENSORS_MARKER, begins_with, is_real_folder

# Marks in the staged run of an --overwrite, which tell how far its swap had come.
REMOVING_OLD, MOVING_NEW = ".removing-old", ".moving-new"

_TRAINER_MARKERS = {
    "checkpoint.safetensors": TENSORS_MARKER,
    "history.csv": rb"(\xef\xbb\xbf)?epoch,loss,nll,kl,elbo,",
}
_MARKERS = _TRAINER_MARKERS | {
    "run.json": rb'\{\s*"format_version": \d+,\s*"dataset":|.*"data_schema":\s*\{\s*"',
    "config.yaml": rb"augment: \S+\s+batch_size: |.*\nsplit_seed: .*\nval_samples: ",
    "model.json": MODEL_MARKER,  # If a manifest is lost.
    "weights.safetensors": TENSORS_MARKER,
    "data.safetensors": TENSORS_MARKER,
    "split.safetensors": TENSORS_MARKER,
    "metrics.json": rb'\{\s*"dataset": [^\n]*\s*"task": [^\n]*\s*"method": |.*"fingerprint": ',
    "report.html": rb".*: uncertainty report</title>",
    "certificate.json": rb'.*"risk_bound": .*"certify_seconds": ',
}
_PART_NAME = re.compile(
    r"(known-?)?(beta-[\d.e+-]+(-\w+-noise|-linear|-smooth|-binned)?-?)?(member-\d+)?|prior"
)


def is_run(folder: Path) -> bool:
    """Whether the folder's run.json says so, or began to before it was damaged."""
    path = folder / "run.json"
    try:
        content = json.loads(path.read_bytes())
    except OSError:
        return False
    except (ValueError, RecursionError):
        return bool(path.stat().st_size) and begins_with(path, _MARKERS["run.json"])
    return isinstance(content, dict) and {"format_version", "data_schema"} <= set(content)


def written_files(folder: Path) -> list[Path]:
    """The files of the run that bayesnn wrote. No link is followed."""
    paths = [path for path, marker in _possible_files(folder) if begins_with(path, marker)]
    report = folder / "report.html"
    page = report.read_bytes() if report in paths else b""
    shown = dict(re.findall(rb'<h2 id="(\w+)">(?:(?!<h2).)*?base64,([^"]*)', page, re.DOTALL))
    return paths + [path for path in _inside(folder / "figures") if _is_figure(path, shown)]


def remove_scratch(folder: Path) -> None:
    """Remove what a killed command had half written."""
    for path, marker in _possible_files(folder):
        for scratch in list(path.parent.glob(f".{path.name}.{'[0-9a-f]' * 16}.partial")):
            scratch.unlink()
        if begins_with(scratch := path.with_name(f".{path.name}.partial"), marker):
            scratch.unlink()
    for scratch in filter(is_real_folder, list(folder.glob(f".report.{'?' * 8}.partial"))):
        shutil.rmtree(scratch)


def _possible_files(folder: Path) -> list[tuple[Path, bytes]]:
    parts = [
        part
        for part in _inside(folder / "parts")
        if is_real_folder(part) and _PART_NAME.fullmatch(part.name)
    ]
    return [
        *((folder / name, marker) for name, marker in _MARKERS.items()),
        *((part / name, marker) for part in parts for name, marker in _TRAINER_MARKERS.items()),
    ]


def _is_figure(path: Path, shown: dict[bytes, bytes]) -> bool:
    """Whether it holds its own name as a mark, or the report shows it under that name."""
    if path.suffix != ".png" or not begins_with(path, rb"\x89PNG"):
        return False
    name, png = os.fsencode(path.stem), path.read_bytes()
    return b"\0bayesnn figure %b." % name in png or base64.b64encode(png) == shown.get(name)


def _inside(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if is_real_folder(folder) else []
