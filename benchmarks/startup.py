"""What the commands cost to start and to end, as multiples of `python -c "import torch"`.

    python benchmarks/startup.py
    python benchmarks/startup.py ../released

Each checkout predicts one row with a run of its own, from the default recipe for tables. The
processes take turns, and each ratio is taken within a round.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from tabulate import tabulate

COMMANDS = {
    "--help": "--help",
    "train --help": "train --help",
    "predict, one row": "predict run ../row.csv --out out.csv",
}


def seconds_of(arguments, checkout, folder):
    environment = os.environ | {"PYTHONPATH": str(checkout), "BAYESNN_OFFLINE": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, check=True, capture_output=True
    )
    return time.perf_counter() - started


def write_tables(folder):
    generator = np.random.default_rng(0)
    area, noise = generator.normal(size=(2, 200))
    table = pd.DataFrame({"area": area, "place": generator.choice(["town", "farm"], 200)})
    table.assign(price=np.sin(2 * area) + noise / 4).to_csv(folder / "table.csv", index=False)
    table[:1].to_csv(folder / "row.csv", index=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("earlier", type=Path, nargs="?", help="a checkout to measure beside this")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--epochs", type=int, default=5, help="of the run's training")
    arguments = parser.parse_args()
    checkouts = {"this": Path(__file__).resolve().parents[1]}
    if arguments.earlier:
        checkouts["earlier"] = arguments.earlier.resolve()

    with tempfile.TemporaryDirectory() as name:
        write_tables(root := Path(name))
        jobs = {("import torch", ""): (["-c", "import torch"], checkouts["this"], root)}
        for label, checkout in checkouts.items():
            (folder := root / label).mkdir()
            train = f"train --data ../table.csv --target price --epochs {arguments.epochs}"
            seconds_of(["-m", "bayesnn", *train.split(), "--out", "run"], checkout, folder)
            for title, line in COMMANDS.items():
                jobs[title, label] = ["-m", "bayesnn", *line.split()], checkout, folder
        rounds = [[seconds_of(*job) for job in jobs.values()] for _ in range(arguments.rounds)]

    seconds = np.array(rounds).T
    rows = [
        [*key, np.median(times), *np.percentile(times / seconds[0], [50, 25, 75])]
        for key, times in zip(jobs, seconds, strict=True)
    ]
    headers = ["", "Checkout", "Seconds", "Over importing torch", "Lower quartile", "Upper"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
