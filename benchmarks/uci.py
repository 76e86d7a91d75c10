"""Regression on five UCI sets, with the literature's 20 splits.

    python benchmarks/uci.py FOLDER_OF_CSVS

Each split's training rows go through the recipe behind `bayesnn train`, which holds some of them
out to choose the kind of noise and to calibrate it. The test rows only score the result.
"""

import argparse
import functools
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import sem
from tabulate import tabulate

from bayesnn.evaluation import regression_metrics
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.config_file import read_config
from bayesnn.pipeline.defaults import with_data_defaults
from bayesnn.pipeline.fitting import fit_model
from bayesnn.pipeline.splits import split_table

SETS = ("concrete", "energy", "kin8nm", "power", "yacht")
CONFIG = Path(__file__).parents[1] / "configs" / "uci.yaml"


def standard_splits(num_rows, count):
    generator = np.random.RandomState(1)
    return [
        np.split(generator.permutation(num_rows), [round(0.9 * num_rows)]) for _ in range(count)
    ]


def score_split(values, table, split):
    """(RMSE, log-likelihood, coverage of 90% intervals), in the target's units."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    train, test = (table.iloc[rows] for rows in split)
    config = RunConfig.parse(values | {"data": "uci", "device": "cpu", "progress": False})
    config = config.model_copy(update={"test_fraction": 0})
    splits = split_table("uci", train.iloc[:, :-1], train.iloc[:, -1:], "point", config)
    fitted = fit_model(with_data_defaults(config, splits), splits)
    torch.manual_seed(0)
    prediction = fitted.predict(fitted.schema.encode(test), num_samples=100)
    metrics = regression_metrics(prediction, torch.tensor(test.iloc[:, -1].to_numpy()))
    return metrics["rmse"], -metrics["nll"], metrics["coverage"]["90"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", type=Path, help="holds concrete.csv and the others; the last column is the target"
    )
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--config", type=Path, default=CONFIG)
    arguments = parser.parse_args()
    rows = []
    with ProcessPoolExecutor(arguments.processes) as pool:
        for name in arguments.sets:
            started = time.perf_counter()
            table = pd.read_csv(arguments.folder / f"{name}.csv").astype(float)
            score = functools.partial(score_split, read_config(arguments.config), table)
            scores = np.array(list(pool.map(score, standard_splits(len(table), arguments.splits))))
            cells = [f"{column.mean():.3f} ± {sem(column):.3f}" for column in scores.T]
            rows.append([name, *cells, round(time.perf_counter() - started)])
    print(tabulate(rows, ["", "RMSE", "Log-likelihood", "90% coverage", "Seconds"], "github"))


if __name__ == "__main__":
    main()
