"""`LearnedPrior`, with and without its floor, beside N(0, 1): the true ELBO, on validation rows.

python benchmarks/learned_prior.py DATA_FOLDER
"""

import argparse
import itertools
import warnings
from pathlib import Path

import measure
import numpy as np
import torch
import zoo_entries as zoo
from convergence import numbers
from torch import nn

import bayesnn as bnn

PRIORS = {
    "N(0, 1)": bnn.GaussianPrior(),
    "LearnedPrior()": bnn.LearnedPrior(),
    "LearnedPrior(min_std=0)": bnn.LearnedPrior(min_std=0),
}


def small_cnn():
    convolutions = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 32, 3, 2), nn.ReLU()
    return nn.Sequential(*convolutions, zoo.mlp(800, 64, 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bnn.PosteriorWarning)
    images = zoo.fashion(7200, 2000, arguments.folder, 0)[:2]
    tasks = {
        "MLP, Fashion-MNIST": (lambda: zoo.mlp(784, 128, 128, 10), images, 10),
        "CNN, Fashion-MNIST": (small_cnn, images, 10),
        "MLP, concrete": (
            lambda: zoo.mlp(8, 64, 64, 1),
            numbers("uci/concrete", arguments.folder),
            80,
        ),
    }
    rows = []
    for (task, (network, data, epochs)), name in itertools.product(tasks.items(), PRIORS):
        scores = []
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            model = bnn.bayesianize(network(), prior=PRIORS[name], init_std=0.01)
            likelihood = None if data is images else bnn.GaussianLikelihood()
            options = {"epochs": epochs, "check_every": epochs, "lr": 3e-3, "val_samples": 16}
            last = bnn.Trainer(model, likelihood, progress=False, **options).fit(*data)[-1]
            scores.append([last.get("val_accuracy", np.nan), last["val_nll"], last["loss"]])
        rows.append([task, name, *(f"{mean:.3f}" for mean in np.mean(scores, 0))])
    measure.print_table(rows, ["Means over seeds", "Prior", "Accuracy", "NLL", "-ELBO per example"])


if __name__ == "__main__":
    main()
