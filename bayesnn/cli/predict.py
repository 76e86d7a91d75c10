"""`bayesnn predict`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from bayesnn.cli import flags
from bayesnn.pipeline.config import PredictOptions

ABOUT = "Predict new rows or images, with their uncertainty."
USAGE = "RUN INPUT --out FILE"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder from `bayesnn train`")
    parser.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="a table, an .npz or .npy, an image or a folder of them",
    )
    flags.add_output_flags(parser, "a .csv, .tsv, .xlsx, .parquet, .json, .jsonl or .csv.gz")
    flags.add_flags(parser, PredictOptions)


def run(arguments: Namespace) -> None:
    from bayesnn.runs.predict import predict_file

    options = PredictOptions.parse(flags.given_values(arguments, PredictOptions))
    count = predict_file(
        arguments.run, arguments.input, arguments.out, options, arguments.overwrite
    )
    print(f"Wrote {count:,} predictions to {arguments.out}")
