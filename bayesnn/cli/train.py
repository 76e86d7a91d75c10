"""`bayesnn train`."""

from argparse import ArgumentParser, Namespace

from bayesnn.cli import flags
from bayesnn.cli.process import is_first_rank
from bayesnn.pipeline.config import RunConfig

ABOUT = "Train a network, by default a CNN on MNIST."
USAGE = "[--config FILE] [--out RUN]"


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_training_flags(parser, RunConfig)


def run(arguments: Namespace) -> None:
    from bayesnn.runs.train import train

    folder = train(
        flags.config_values(arguments, RunConfig),
        arguments.out,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        trust_code=arguments.trust_code,
    )
    if is_first_rank():
        print(folder)
