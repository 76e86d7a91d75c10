"""The CUDA tests, the default recipe, `fit` and the benchmarks, most important first.

It installs and downloads nothing. A stage that lacks a package is skipped, and the summary says so.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
MISSING = re.compile(r"No module named '?(\w+)")


def stages(device, run):
    on_device = ["--device", device]
    timed = [*on_device, "--threads", "1"]
    train = ["-m", "bayesnn", "train", "--out", run, "--overwrite", "--no-progress", *on_device]
    return {
        "tests": ["-m", "pytest", "-q", "-p", "scripts.skip_missing", "-m", "cuda"],
        "recipe": train,
        "fit": ["scripts/check_fit.py", *on_device],
        "step": ["benchmarks/training_step.py", *timed],
        "prediction": ["benchmarks/prediction.py", *timed],
        "report": ["-m", "bayesnn", "evaluate", run, *on_device],
    }


def run_stage(arguments, figures):
    """Run it with its output shown and kept, and say how it went."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"BAYESNN_OFFLINE": "1", "PYTHONPATH": path}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = ""
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        for line in process.stdout:
            output += line
            show(line.rstrip(), figures)
    missing = ", ".join(sorted(set(MISSING.findall(output))))
    if process.returncode == 0:
        return f"passed, but for the parts that need {missing}" if missing else "passed"
    is_cause = missing and "No module named" in output.strip().splitlines()[-1]
    return f"skipped, as it needs {missing}" if is_cause else "FAILED"


def show(text, figures):
    for file in sys.stdout, figures:
        print(text, file=file, flush=True)


def main():
    names = list(stages("", ""))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu-check")
    parser.add_argument("--stages", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA device, and torch finds none")
    options.out.mkdir(parents=True, exist_ok=True)
    commands, results = stages(options.device, str(options.out.resolve() / "run")), {}
    with (options.out / "figures.txt").open("w") as figures:
        show(f"Python {sys.version.split()[0]}, torch {torch.__version__}", figures)
        for name in options.stages:
            show(f"\n## {name}", figures)
            if name == "report" and not results.get("recipe", "passed").startswith("passed"):
                results[name] = "skipped, as it needs the recipe's run"
            else:
                results[name] = run_stage(commands[name], figures)
        show("\n## Summary\n" + "\n".join(map(": ".join, results.items())), figures)
    sys.exit("FAILED" in results.values())


if __name__ == "__main__":
    main()
