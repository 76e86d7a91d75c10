"""The files of a run, and telling them from the user's by what they hold."""

import base64
import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from bayesnn.files import TENSORS_MARKER, is_own, not_ours, require_own, scratch_files
from bayesnn.training.checkpoint import HISTORY_MARKER
from bayesnn.training.trainer import CHECKPOINT_FILE, HISTORY_FILE

CONFIG_FILE, INFO_FILE = "config.yaml", "run.json"
WEIGHTS_FILE, SPLIT_FILE = "weights.safetensors", "split.safetensors"
DATA_FILE = "data.safetensors"  # Format 1's copy of the rows.
METRICS_FILE, REPORT_FILE, CERTIFICATE_FILE = "metrics.json", "report.html", "certificate.json"
PARTS_FOLDER, FIGURES_FOLDER = "parts", "figures"

# The figures come first, because the report is what shows a released version's to be ours.
RESULTS = (FIGURES_FOLDER, METRICS_FILE, REPORT_FILE, CERTIFICATE_FILE)
TRAINED = (WEIGHTS_FILE, CHECKPOINT_FILE, HISTORY_FILE, PARTS_FOLDER)
HEADER = (DATA_FILE, SPLIT_FILE, CONFIG_FILE, INFO_FILE)
RUN_FILES = (*RESULTS, *TRAINED, *HEADER)

# How each file begins, so that one which was cut short is still known.
_MARKERS = {
    INFO_FILE: rb'\{\s*"format_version": \d+,\s*"dataset":|.*"data_schema":\s*\{\s*"',
    CONFIG_FILE: rb"augment: \S+\s+batch_size: |.*\nsplit_seed: .*\nval_samples: ",
    WEIGHTS_FILE: TENSORS_MARKER,
    DATA_FILE: TENSORS_MARKER,
    SPLIT_FILE: TENSORS_MARKER,
    CHECKPOINT_FILE: TENSORS_MARKER,
    HISTORY_FILE: HISTORY_MARKER,
    METRICS_FILE: rb'\{\s*"dataset": [^\n]*\s*"task": [^\n]*\s*"method": |.*"fingerprint": ',
    REPORT_FILE: rb".*: uncertainty report</title>",
    CERTIFICATE_FILE: rb'.*"risk_bound": .*"certify_seconds": ',
}
_PART_NAME = re.compile(
    r"(known-?)?(beta-[\d.e+-]+(-\w+-noise|-linear|-smooth|-binned)?-?)?(member-\d+)?|prior"
)


def is_run(folder: Path) -> bool:
    """Whether the folder's run.json says so, or began to before it was damaged."""
    path = folder / INFO_FILE
    try:
        content = json.loads(path.read_bytes())
    except OSError:
        return False
    except (ValueError, RecursionError):
        return bool(path.stat().st_size) and is_own(path, _MARKERS[INFO_FILE])
    return isinstance(content, dict) and {"format_version", "data_schema"} <= set(content)


def folder_of_part(folder: Path, part: str) -> Path:
    """Where a part of the training keeps its checkpoint. The part with no name is the run's own."""
    return folder / PARTS_FOLDER / part if part else folder


def own_files(folder: Path, names: Iterable[str] = RUN_FILES) -> list[Path]:
    """The files under those names that bayesnn wrote. No link is followed."""
    found = []
    for name in names:
        if name == FIGURES_FOLDER:
            found += _own_figures(folder)
        elif name == PARTS_FOLDER:
            for part in filter(is_real_folder, _parts(folder)):
                found += own_files(part, (CHECKPOINT_FILE, HISTORY_FILE))
        elif is_own(folder / name, _MARKERS[name]):
            found.append(folder / name)
    return found


def require_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Refuse if writing under those names would replace something that bayesnn did not write."""
    for name in names:
        if name != PARTS_FOLDER:
            require_own(folder / name, _MARKERS[name])
            continue
        require_real_folder(folder / name)
        for part in _parts(folder):
            require_real_folder(part)
            require_replaceable(part, (CHECKPOINT_FILE, HISTORY_FILE))


def clear(folder: Path, names: Iterable[str] = RUN_FILES) -> None:
    """Remove what bayesnn wrote, and a run's own folders if they are empty, and nothing else."""
    for path in own_files(folder, names):
        path.unlink()
    for inner in *_parts(folder), folder / PARTS_FOLDER, folder / FIGURES_FOLDER:
        remove_if_empty(inner)


def remove_scratch(folder: Path) -> None:
    """Remove what a killed command had half written of a run's files."""
    for each in filter(is_real_folder, [folder, *_parts(folder)]):
        for name, marker in _MARKERS.items():
            for path in scratch_files(each / name):
                path.unlink()
            if is_own(released := each / f".{name}.partial", marker):  # The first release's name.
                released.unlink()


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def require_real_folder(path: Path) -> None:
    if os.path.lexists(path) and not is_real_folder(path):
        raise not_ours(path)


def _parts(folder: Path) -> list[Path]:
    return [path for path in _inside(folder / PARTS_FOLDER) if _PART_NAME.fullmatch(path.name)]


def _own_figures(folder: Path) -> list[Path]:
    """Those that hold their own name as a mark, or that the report shows under that name."""
    page = b"".join(path.read_bytes() for path in own_files(folder, [REPORT_FILE]))
    shown = dict(re.findall(rb'<h2 id="(\w+)">(?:(?!<h2).)*?base64,([^"]*)', page, re.DOTALL))

    def is_figure(path: Path) -> bool:
        name = os.fsencode(path.stem)
        if path.suffix != ".png" or not is_own(path, rb"\x89PNG"):
            return False
        png = path.read_bytes()
        return b"\0bayesnn figure %b." % name in png or base64.b64encode(png) == shown.get(name)

    return list(filter(is_figure, _inside(folder / FIGURES_FOLDER)))


def _inside(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if is_real_folder(folder) else []
