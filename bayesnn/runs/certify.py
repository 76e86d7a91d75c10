"""`bayesnn certify`."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from bayesnn.files import write_json
from bayesnn.pac_bayes import Certificate
from bayesnn.pipeline.certify import CertifyConfig, certify_fitted, fit_certifiable, prepare
from bayesnn.runs import writing
from bayesnn.runs.contents import CERTIFICATE_FILE
from bayesnn.runs.run import Run
from bayesnn.training import environment as env

log = logging.getLogger(__name__)


def train_and_certify(
    values: dict[str, Any], out: Path | None = None, *, overwrite: bool = False
) -> tuple[Certificate, Path]:
    """Train and certify by the config `values`, and return the certificate and the run's folder."""
    given = CertifyConfig.parse(values)
    device, out = env.pick_device(given.device), writing.destination(out, overwrite)
    if out is not None:
        writing.require_room(out, "certify", overwrite)
    config, splits = prepare(given)
    torch.set_num_threads(config.threads or torch.get_num_threads())

    env.start_on(device)
    job = writing.new_run(out, config.run_config(), splits, "certify", overwrite)
    with writing.on_first_rank(job) as (folder, place):
        run = Run.of(fit_certifiable(config, splits, place))
        if env.rank() == 0:
            run.save(place)
        certificate, context = certify_fitted(config, splits, run)
        if env.rank() == 0:
            write_json(place / CERTIFICATE_FILE, dataclasses.asdict(certificate) | context)
    log.info("Its error on the %s test set: %.2f%%.", splits.name, 100 * context["test_error"])
    return certificate, folder
