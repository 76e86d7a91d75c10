"""`bayesnn certify`."""

from argparse import ArgumentParser, Namespace

from bayesnn.cli import flags
from bayesnn.cli.process import is_first_rank
from bayesnn.pipeline.config import CertifyConfig

ABOUT = "Train a classifier, and bound its true error."
USAGE = "[--config FILE] [--out RUN]"


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_training_flags(parser, CertifyConfig)


def run(arguments: Namespace) -> None:
    from bayesnn.runs.certify import beside_held_out, train_and_certify
    from bayesnn.runs.folders import CERTIFICATE_FILE

    certificate, folder = train_and_certify(
        flags.config_values(arguments, CertifyConfig),
        arguments.out,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        trust_code=arguments.trust_code,
    )
    if is_first_rank():
        path = folder / CERTIFICATE_FILE
        print(certificate, beside_held_out(folder), f"Certificate: {path}", sep="\n\n")
