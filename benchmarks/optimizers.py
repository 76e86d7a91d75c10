"""What each optimiser reaches at its defaults, on two sets of images and a regression.

    python benchmarks/optimizers.py KIN8NM_CSV

Each is the recipe of `bayesnn train`, on at most 20,000 examples, and is scored on the test set.
"""

import argparse
import dataclasses
import time

import measure
import pandas as pd
import torch

from bayesnn import evaluation
from bayesnn.data.mnist import load_images
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.fitting import fit_run

CONTENDERS = {
    "Plain, calibrated": {"method": "plain", "calibrate": True},
    "Adam": {"beta": 1},
    "Natural gradient": {"beta": 1, "optimizer": "natural"},
    "Adam, tempered": {"beta": 0.2},
    "Natural gradient, tempered": {"beta": 0.2, "optimizer": "natural"},
}
UNFAMILIAR = {"fashion-mnist": "mnist", "mnist": "fashion-mnist"}
MAX_EXAMPLES = 20_000


def score(values):
    spec, splits = resolve(RunConfig.parse({"calibrate": False, "progress": False} | values))
    splits = dataclasses.replace(splits, train=tuple(t[:MAX_EXAMPLES] for t in splits.train))
    started = time.process_time()
    fitted, (x, y) = fit_run(spec, splits), splits.test
    seconds = time.process_time() - started
    torch.manual_seed(0)
    prediction = fitted.predict(x, num_samples=10)
    if spec.data.data in UNFAMILIAR:
        metrics = evaluation.classification_metrics(prediction.probs, y)
        others = fitted.predict(load_images(UNFAMILIAR[spec.data.data], "test")[0], num_samples=10)
        auroc = evaluation.ood_metrics(prediction.entropy, others.entropy)["auroc"]
        cells = [f"{metrics['accuracy']:.2%}", f"{metrics['nll']:.3f}", f"{auroc:.3f}"]
    else:
        metrics = evaluation.regression_metrics(prediction, fitted.in_user_units(y))
        cells = [f"{metrics['rmse']:.4f}", f"{metrics['nll']:.3f}", ""]
    return [*cells, f"{fitted.history[-1]['loss']:.3f}", f"{seconds:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="a CSV whose last column is a number to predict")
    table = parser.parse_args().table
    torch.set_num_threads(1)
    target = pd.read_csv(table, nrows=0).columns[-1]
    problems = [{"data": table, "target": target, "model": "mlp", "noise": "constant"}]
    problems += [{"data": name, "epochs": 15, "check_every": 15} for name in UNFAMILIAR]
    for problem in problems:
        rows = [[name, *score(problem | options)] for name, options in CONTENDERS.items()]
        headers = problem["data"], "Accuracy or RMSE", "NLL", "AUROC", "Training loss", "CPU s"
        measure.print_table(rows, headers)


if __name__ == "__main__":
    main()
