"""`BayesianRegressor` at its defaults on five UCI sets, with the literature's 20 splits.

python benchmarks/uci.py FOLDER_OF_CSVS
"""

import argparse
import functools
from pathlib import Path

import measure
import numpy as np
import pandas as pd
import table_baselines
import torch
from scipy.stats import sem
from sklearn.metrics import root_mean_squared_error
from threadpoolctl import threadpool_limits

from bayesnn.evaluation import regression_metrics
from bayesnn.sklearn import BayesianRegressor

SETS = ("concrete", "energy", "kin8nm", "power", "yacht")
BASELINES = {"HistGradientBoosting": table_baselines.boosting, "CatBoost": table_baselines.catboost}
COLUMNS = ("Log-likelihood", "90% coverage", "RMSE", *(f"RMSE, {name}" for name in BASELINES))


def standard_splits(num_rows, count):
    generator = np.random.RandomState(1)
    return [
        np.split(generator.permutation(num_rows), [round(0.9 * num_rows)]) for _ in range(count)
    ]


def score_split(table, split):
    """The scores of `COLUMNS`, in the target's units."""
    torch.set_num_threads(1)
    (x, y), (x_test, y_test) = ((table.iloc[rows, :-1], table.iloc[rows, -1]) for rows in split)
    with threadpool_limits(1):
        prediction = BayesianRegressor(progress=False).fit(x, y).predict_distribution(x_test)
        baselines = [fit(x, y, classifies=False).predict(x_test) for fit in BASELINES.values()]
    metrics = regression_metrics(prediction, y_test.to_numpy())
    errors = [root_mean_squared_error(y_test, guesses) for guesses in baselines]
    return -metrics["nll"], metrics["coverage"]["90"], metrics["rmse"], *errors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", type=Path, help="holds concrete.csv and the others; the last column is the target"
    )
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    print(measure.describe(torch.device("cpu")))
    with measure.processes(arguments.processes) as pool:
        for name in arguments.sets:
            table = pd.read_csv(arguments.folder / f"{name}.csv").astype(float)
            splits = standard_splits(len(table), arguments.splits)
            scores = np.array(list(pool.map(functools.partial(score_split, table), splits)))
            cells = [f"{column.mean():.3f} ± {sem(column):.3f}" for column in scores.T]
            measure.print_table([[name, *cells]], ["Mean ± standard error", *COLUMNS])


if __name__ == "__main__":
    main()
