"""`bayesnn certify`."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from bayesnn import environment as env
from bayesnn.files import write_json
from bayesnn.pac_bayes import Certificate
from bayesnn.pac_bayes.certificate import percent_above
from bayesnn.pipeline.calibrating import learn_novelty
from bayesnn.pipeline.certify import certify_run, fit_certifiable, prepare, specs_of
from bayesnn.pipeline.config import CertifyConfig
from bayesnn.pipeline.summaries import summarise
from bayesnn.runs import folders, writing
from bayesnn.runs.folders import CERTIFICATE_FILE
from bayesnn.runs.storage import write_run

log = logging.getLogger(__name__)


def train_and_certify(
    values: Mapping[str, object],
    out: Path | None = None,
    *,
    overwrite: bool = False,
    resume: bool = False,
    trust_code: bool = False,
) -> tuple[Certificate, Path]:
    """Train and certify by the config `values`, and return the certificate and the run's folder."""
    flags = {"resume": resume, "overwrite": overwrite, "trust_code": trust_code}
    given = CertifyConfig.parse(values)
    with writing.training(given, prepare, out, **flags) as (config, splits, paths):
        log.info("If it stops: bayesnn certify --resume --out %s", paths.folder)
        spec, bound = specs_of(config)
        run = fit_certifiable(spec, bound, splits, paths.checkpoints)
        if env.rank() == 0:
            learn_novelty(run, splits)  # It still predicts by draws, as the bound is on those.
            summarise(run, splits)
            with folders.updating(paths.working) as scratch:
                write_run(scratch, run)
        certificate, context = certify_run(run, bound, splits)
        if env.rank() == 0:
            with folders.updating(paths.working) as scratch:
                write_json(scratch / CERTIFICATE_FILE, dataclasses.asdict(certificate) | context)
    log.info("Its error on the %s test set: %.2f%%.", splits.name, 100 * context["test_error"])
    return certificate, paths.folder


def beside_held_out(folder: Path) -> str:
    """How the run's certificate compares with the plain bound from its test rows."""
    saved = json.loads((folder / CERTIFICATE_FILE).read_bytes())
    drawn, means = saved["held_out_bound"], saved["held_out_bound_of_means"]
    better = "The certificate is the tighter."
    if min(drawn, means) <= saved["risk_bound"]:
        better = "Held-out rows serve you better, if you chose nothing by them."
    if min(drawn, means, saved["risk_bound"]) >= saved["error_of_a_guess"]:
        better = (
            "None of these beats always answering the commonest class, which errs "
            f"{saved['error_of_a_guess']:.1%} of the time; a useful bound needs more rows."
        )
    return (
        f"With the same probability, {saved['num_held_out']:,} held-out rows, one of each "
        f"group, bound that error by {percent_above(drawn)}, and the error at the posterior's "
        f"means by {percent_above(means)}. {better}"
    )
