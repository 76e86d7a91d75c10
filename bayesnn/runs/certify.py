"""`bayesnn certify`."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from bayesnn.pac_bayes import Certificate
from bayesnn.pipeline.certify import CertifyConfig, certify_fitted, fit_certifiable, prepare
from bayesnn.runs import folders
from bayesnn.runs.run import Run, RunInfo, write_header
from bayesnn.training.environment import pick_device
from bayesnn.training.files import write_json

log = logging.getLogger(__name__)


def train_and_certify(
    values: dict[str, Any], out: Path | None = None, *, overwrite: bool = False
) -> tuple[Certificate, Path]:
    """Train and certify by the config `values`, and return the certificate and the run's folder."""
    given = CertifyConfig.parse(values)
    pick_device(given.device)
    if out is not None:
        folders.require_vacant(out, overwrite, can_resume=False)
    config, splits = prepare(given)
    torch.set_num_threads(config.threads or torch.get_num_threads())

    folder = out or folders.new_folder(f"{Path(splits.name).stem}-certified")
    with folders.locked(folder):
        folders.clear(folder)
        info = RunInfo(dataset=splits.name, data_schema=splits.schema, command="certify")
        write_header(folder, config.run_config(), splits, info)
        run = Run.of(fit_certifiable(config, splits, folder))
        run.save(folder)
        certificate, context = certify_fitted(config, splits, run)
        write_json(folder / folders.CERTIFICATE_FILE, dataclasses.asdict(certificate) | context)
    log.info("Its error on the %s test set: %.2f%%.", splits.name, 100 * context["test_error"])
    return certificate, folder
