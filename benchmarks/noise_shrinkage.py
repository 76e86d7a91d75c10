"""The recipe for tables, with and without shrinking the noise that it fitted out of fold.

python benchmarks/noise_shrinkage.py FOLDER_OF_CSVS

Each split of uci.py leaves its test rows out, and scores on a fifth of its training rows.
"""

import argparse
from pathlib import Path
from unittest import mock

import measure
import numpy as np
import pandas as pd
import torch
from scipy.stats import sem
from uci import SETS, standard_splits

from bayesnn.evaluation import regression_metrics
from bayesnn.predicting.calibration import Calibration
from bayesnn.sklearn import BayesianRegressor

COLUMNS = "Fall in NLL", "90% coverage, as fitted", "Shrunk"


def score(table, rows):
    train, val = np.split(rows, [round(0.8 * len(rows))])
    (x, y), (x_val, y_val) = ((table.iloc[r, :-1], table.iloc[r, -1]) for r in (train, val))
    shrink, unshrunk = Calibration.for_whole_mixture, {}

    def recording(calibration, *arguments):
        shrunk = shrink(calibration, *arguments)
        unshrunk[shrunk.noise_scale[0]] = calibration
        return shrunk

    with mock.patch.object(Calibration, "for_whole_mixture", recording):
        model = BayesianRegressor(progress=False).fit(x, y)
    scores = []
    for _ in range(2):
        scores.append(regression_metrics(model.predict_distribution(x_val), y_val.to_numpy()))
        for predictor in filter(None, [model.model_.predictor, model.model_.predictor.known]):
            calibration = predictor.calibration
            predictor.calibration = unshrunk.get(calibration.noise_scale[0], calibration)
    after, before = scores
    return before["nll"] - after["nll"], before["coverage"]["90"], after["coverage"]["90"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="as for uci.py")
    parser.add_argument("--splits", type=int, default=4)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(measure.describe(torch.device("cpu")))
    for name in SETS:
        table = pd.read_csv(arguments.folder / f"{name}.csv").astype(float)
        splits = standard_splits(len(table), arguments.splits)
        scores = np.array([score(table, train) for train, _ in splits])
        cells = [f"{column.mean():.3f} ± {sem(column):.3f}" for column in scores.T]
        measure.print_table([[name, *cells]], ["Mean ± standard error", *COLUMNS])


if __name__ == "__main__":
    main()
