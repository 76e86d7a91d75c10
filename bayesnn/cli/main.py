"""The commands, and the one place where a user's mistake becomes one line."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

import bayesnn
from bayesnn.cli.flags import add_flags, given_values
from bayesnn.cli.process import Terminated, command_process, is_first_rank
from bayesnn.errors import InputError, NonFiniteLossError
from bayesnn.kernels import native
from bayesnn.pipeline.certify_config import CertifyConfig
from bayesnn.pipeline.config import (
    EvaluateOptions,
    ExportOptions,
    PosteriorOptions,
    PredictOptions,
    RunConfig,
)
from bayesnn.pipeline.config_file import read_config
from bayesnn.records import Options
from bayesnn.runs import contents, folders
from bayesnn.runs.certify import beside_held_out, train_and_certify
from bayesnn.runs.export import export_onnx
from bayesnn.runs.posterior import fit_posterior_of_run
from bayesnn.runs.predict import predict_file
from bayesnn.runs.run import open_run
from bayesnn.runs.train import train
from bayesnn.sampling.memory import is_out_of_memory


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with command_process():
            arguments.command(arguments)
    except (InputError, NonFiniteLossError, OSError) as error:
        print(f"bayesnn: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        fix = "use a smaller network, batch_size, num_samples or input"
        print(f"bayesnn: error: out of memory; {fix}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print("bayesnn: stopped", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    return 0


def _train(arguments: argparse.Namespace) -> None:
    folder = train(
        _config_values(arguments, RunConfig),
        arguments.out,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        trust_code=arguments.trust_code,
    )
    if is_first_rank():
        print(folder)


def _evaluate(arguments: argparse.Namespace) -> None:
    from bayesnn.reports.evaluate import evaluate  # Plots and metrics are slow to import.

    options = EvaluateOptions.parse(given_values(arguments, EvaluateOptions))
    folder = arguments.run or folders.latest_run()
    print(evaluate(folder, options, arguments.compare))
    print(f"\nReport: {(folder / contents.REPORT_FILE).resolve()}")


def _predict(arguments: argparse.Namespace) -> None:
    options = PredictOptions.parse(given_values(arguments, PredictOptions))
    count = predict_file(arguments.run, arguments.input, arguments.out, options)
    print(f"Wrote {count:,} predictions to {arguments.out}")


def _export(arguments: argparse.Namespace) -> None:
    options = ExportOptions.parse(given_values(arguments, ExportOptions))
    run = open_run(arguments.run, trust_code=options.trust_code)
    export_onnx(run, arguments.out, **options.model_dump(exclude={"trust_code"}))
    print(f"Wrote {arguments.out}, which gives the same results in ONNX Runtime as in torch.")


def _fit_posterior(arguments: argparse.Namespace) -> None:
    options = PosteriorOptions.parse(given_values(arguments, PosteriorOptions))
    print(fit_posterior_of_run(arguments.run, arguments.out, options, arguments.overwrite))


def _certify(arguments: argparse.Namespace) -> None:
    values = _config_values(arguments, CertifyConfig)
    flags = {key: getattr(arguments, key) for key in ("overwrite", "resume", "trust_code")}
    certificate, folder = train_and_certify(values, arguments.out, **flags)
    if is_first_rank():
        path = folder / contents.CERTIFICATE_FILE
        print(certificate, beside_held_out(folder), f"Certificate: {path}", sep="\n\n")


def _config_values(arguments: argparse.Namespace, options: type[Options]) -> dict[str, Any]:
    from_file = read_config(arguments.config) if arguments.config else {}
    flags = given_values(arguments, options)
    if "beta" in flags:  # The file's grid would otherwise win over the flag.
        from_file.pop("beta_grid", None)
    if "lr" in flags and "plain_lr" in from_file:  # Likewise.
        from_file["plain_lr"] = flags["lr"]
    return from_file | flags


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if "required" in message and ("RUN" in message or "INPUT" in message):
            message += " (before the flags, as some take every word that follows them)"
        self.exit(2, f"{self.prog}: error: {message}; see --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bayesnn", description=bayesnn.__doc__)
    version = f"bayesnn {bayesnn.__version__}, torch {torch.__version__}, {native.describe()}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[..., None], options: type[Options], usage: str, about: str
    ) -> Any:
        sub = commands.add_parser(
            name,
            help=about,
            description=about,
            usage=f"%(prog)s {usage} [options]",
            allow_abbrev=False,
        )
        sub.set_defaults(command=command)
        add_flags(sub, options)
        return sub

    usage = "[--config FILE] [--out RUN]"
    training = add("train", _train, RunConfig, usage, "Train a network, by default a CNN on MNIST.")
    evaluation = add(
        "evaluate",
        _evaluate,
        EvaluateOptions,
        "[RUN]",
        "Write a run's metrics.json and report.html.",
    )
    prediction = add(
        "predict",
        _predict,
        PredictOptions,
        "RUN INPUT --out FILE.csv",
        "Predict new rows or images, with their uncertainty.",
    )
    certifying = add(
        "certify", _certify, CertifyConfig, usage, "Train a classifier, and bound its true error."
    )
    fitting = add(
        "fit-posterior",
        _fit_posterior,
        PosteriorOptions,
        "RUN [--out NEW_RUN]",
        "Make a Bayesian run from a plain one, with no training.",
    )
    exporting = add(
        "export",
        _export,
        ExportOptions,
        "RUN --out FILE.onnx",
        "Write a run as ONNX, with its calibration and uncertainties.",
    )
    exporting.add_argument(
        "--out", type=Path, required=True, metavar="FILE.onnx", help="the file to write"
    )
    for sub in prediction, exporting:
        sub.add_argument("run", type=Path, metavar="RUN", help="a folder from `bayesnn train`")
    fitting.add_argument("run", type=Path, metavar="RUN", help="a plain network or an ensemble")
    for sub in training, certifying:
        sub.add_argument(
            "--config",
            type=Path,
            metavar="FILE",
            help="YAML with any of the options below; flags override it",
        )
    for sub in training, certifying, fitting:
        sub.add_argument("--out", type=Path, metavar="RUN", help="by default a new folder in runs/")
        sub.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    for sub in training, certifying:
        sub.add_argument(
            "--resume", action="store_true", help="continue the run in --out, or else the latest"
        )
        sub.add_argument(
            "--trust-code", action="store_true", help="let a resumed run call its model factory"
        )
    evaluation.add_argument(
        "run", type=Path, nargs="?", metavar="RUN", help="by default the latest"
    )
    evaluation.add_argument(
        "--compare", type=Path, nargs="+", default=[], metavar="RUN", help="runs to show beside it"
    )
    prediction.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="a table, an .npz or .npy, an image or a folder of them",
    )
    prediction.add_argument(
        "--out", type=Path, required=True, metavar="FILE.csv", help="the file to write"
    )
    return parser
