"""Old import paths, until their users import from `folders`."""

from collections.abc import Iterable
from pathlib import Path

from bayesnn.files import is_real_folder  # noqa: F401
from bayesnn.runs.folders import (  # noqa: F401
    CONFIG_FILE,
    FIGURES_FOLDER,
    INFO_FILE,
    METRICS_FILE,
    REPORT_FILE,
    WEIGHTS_FILE,
    is_run,
)
from bayesnn.saving.legacy.folders import written_files


def require_replaceable(folder: Path, names: Iterable[str]) -> None:
    pass


def clear(folder: Path, names: Iterable[str]) -> None:
    for path in written_files(folder):
        if path.parent.name in names:
            path.unlink()
