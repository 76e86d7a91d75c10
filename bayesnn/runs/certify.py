"""`bayesnn certify`."""

import dataclasses
import functools
import json
import logging
from pathlib import Path
from typing import Any

import torch

from bayesnn import environment as env
from bayesnn.files import write_json
from bayesnn.pac_bayes import Certificate
from bayesnn.pac_bayes.certificate import percent_above
from bayesnn.pipeline.certify import CertifyConfig, certify_fitted, fit_certifiable, prepare
from bayesnn.pipeline.summaries import summarise
from bayesnn.runs import contents, resuming, writing
from bayesnn.runs.contents import CERTIFICATE_FILE
from bayesnn.runs.run import Run, read_header

log = logging.getLogger(__name__)


def train_and_certify(
    values: dict[str, Any],
    out: Path | None = None,
    *,
    overwrite: bool = False,
    resume: bool = False,
    trust_code: bool = False,
) -> tuple[Certificate, Path]:
    """Train and certify by the config `values`, and return the certificate and the run's folder."""
    config = CertifyConfig.parse(values)
    out, place = resuming.locate(out, "certify", resume, overwrite)
    if out is not None and place is not None:
        header = read_header(place)
        config, splits = resuming.reopen(place, header, "certify", config, trust_code)
        contents.require_replaceable(place, [CERTIFICATE_FILE])
        job = writing.continued_run(writing.Site(out, place), header, config.run_config())
    else:
        env.pick_device(config.device)
        config, splits = prepare(config)
        shared, own = config.run_config(), config.own_options()
        job = writing.new_run(
            out, shared, splits, "certify", overwrite, resume, certify_options=own
        )
    torch.set_num_threads(config.threads or torch.get_num_threads())

    env.start_on(env.pick_device(config.device))
    with writing.on_first_rank(job) as (folder, place):
        log.info("If it stops: bayesnn certify --resume --out %s", folder)
        checkpoints = functools.partial(contents.folder_of_part, place)
        run = Run.of(fit_certifiable(config, splits, checkpoints))
        if env.rank() == 0:
            summarise(run, splits)
            run.save(place)
        certificate, context = certify_fitted(config, splits, run)
        if env.rank() == 0:
            write_json(place / CERTIFICATE_FILE, dataclasses.asdict(certificate) | context)
    log.info("Its error on the %s test set: %.2f%%.", splits.name, 100 * context["test_error"])
    return certificate, folder


def beside_held_out(folder: Path) -> str:
    """How the run's certificate compares with the plain bound from its test rows."""
    found = json.loads((folder / CERTIFICATE_FILE).read_bytes())
    drawn, means = found["held_out_bound"], found["held_out_bound_of_means"]
    better = "The certificate is the tighter."
    if min(drawn, means) <= found["risk_bound"]:
        better = "Held-out rows serve you better, if you chose nothing by them."
    if min(drawn, means, found["risk_bound"]) >= found["error_of_a_guess"]:
        better = (
            "None of these beats always answering the commonest class, which errs "
            f"{found['error_of_a_guess']:.1%} of the time; a useful bound needs more rows."
        )
    return (
        f"With the same probability, {found['num_held_out']:,} held-out rows, one of each "
        f"group, bound that error by {percent_above(drawn)}, and the error at the posterior's "
        f"means by {percent_above(means)}. {better}"
    )
