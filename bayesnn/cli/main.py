"""The `bayesnn` command, and the one place where a user's mistake becomes one line.

Each command's module imports torch only in its `run`, so that `--help` answers at once.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import bayesnn
from bayesnn.cli import certify, evaluate, export, fit_posterior, predict, train
from bayesnn.cli.process import Terminated, command_settings, libraries_imported
from bayesnn.errors import InputError, NonFiniteLossError

_COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "certify": certify,
    "fit-posterior": fit_posterior,
    "export": export,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with libraries_imported(), command_settings():
            arguments.command(arguments)
    except (InputError, NonFiniteLossError, OSError) as error:
        print(f"bayesnn: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (MemoryError, RuntimeError) as error:
        from bayesnn.sampling.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        fix = "use a smaller network, batch_size, num_samples or input"
        print(f"bayesnn: error: out of memory; {fix}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print("bayesnn: stopped", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if "required" in message and ("RUN" in message or "INPUT" in message):
            message += " (before the flags, as some take every word that follows them)"
        self.exit(2, f"{self.prog}: error: {message}; see --help\n")


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        import torch

        from bayesnn.kernels import native

        print(f"bayesnn {bayesnn.__version__}, torch {torch.__version__}, {native.describe()}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bayesnn", description=bayesnn.__doc__)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the versions")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.ABOUT,
            description=module.ABOUT,
            usage=f"%(prog)s {module.USAGE} [options]",
            allow_abbrev=False,
        )
        command.set_defaults(command=module.run)
        module.add_arguments(command)
    return parser
