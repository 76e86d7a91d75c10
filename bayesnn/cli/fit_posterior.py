"""`bayesnn fit-posterior`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from bayesnn.cli import flags
from bayesnn.pipeline.config import PosteriorOptions

ABOUT = "Make a Bayesian run from a plain one, with no training."
USAGE = "RUN [--out NEW_RUN]"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a plain network or an ensemble")
    flags.add_new_run_flags(parser, "NEW_RUN")
    flags.add_flags(parser, PosteriorOptions)


def run(arguments: Namespace) -> None:
    from bayesnn.runs.posterior import fit_posterior_of_run

    options = PosteriorOptions.parse(flags.given_values(arguments, PosteriorOptions))
    print(fit_posterior_of_run(arguments.run, arguments.out, options, arguments.overwrite))
