"""`bayesnn export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from bayesnn.cli import flags
from bayesnn.errors import InputError
from bayesnn.pipeline.config import ExportOptions

ABOUT = "Write a run as ONNX, with its calibration and uncertainties."
USAGE = "RUN --out FILE.onnx"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder from `bayesnn train`")
    flags.add_output_flags(parser, "the .onnx file to write")
    flags.add_flags(parser, ExportOptions)


def run(arguments: Namespace) -> None:
    from bayesnn import export_onnx, open_run

    options = ExportOptions.parse(flags.given_values(arguments, ExportOptions))
    if arguments.out.suffix.lower() != ".onnx":
        raise InputError(f"export writes ONNX, and --out is {arguments.out}; end its name in .onnx")
    opened = open_run(arguments.run, trust_code=options.trust_code)
    settings = options.model_dump(include={"num_samples", "seed", "level"})
    settings["method"] = opened.method_for(options.asked_method)
    export_onnx(opened, arguments.out, overwrite=arguments.overwrite, **settings)
    print(f"Wrote {arguments.out}, which gives the same results in ONNX Runtime as in torch.")
