"""`bayesnn evaluate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from bayesnn.cli import flags
from bayesnn.pipeline.config import EvaluateOptions

ABOUT = "Write a run's metrics.json and report.html."
USAGE = "[RUN]"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, nargs="?", metavar="RUN", help="by default the latest")
    parser.add_argument(
        "--compare", type=Path, nargs="+", default=[], metavar="RUN", help="runs to show beside it"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace metrics or a report that you have edited"
    )
    flags.add_flags(parser, EvaluateOptions)


def run(arguments: Namespace) -> None:
    from bayesnn.reports.evaluate import evaluate
    from bayesnn.runs.folders import REPORT_FILE, latest_run

    options = EvaluateOptions.parse(flags.given_values(arguments, EvaluateOptions))
    folder = arguments.run or latest_run()
    print(evaluate(folder, options, arguments.compare, overwrite=arguments.overwrite))
    print(f"\nReport: {(folder / REPORT_FILE).resolve()}")
