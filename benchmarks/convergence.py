"""How often `why_unconverged` misses a poor fit, or objects to a good one.

python benchmarks/convergence.py DATA_FOLDER

Each task is trained on a grid of rates and lengths. A fit is good if its validation NLL is near the
grid's best, poor if both that and its training NLL are far behind, and overfitted if only the
validation NLL is. The rule's limits were chosen on the first four tasks.
"""

import argparse
import collections
import functools
import itertools
import json
import math
import warnings
from pathlib import Path

import measure
import torch
import torch.nn.functional as F  # noqa: N812
import zoo_entries as zoo

import bayesnn as bnn
from bayesnn.training.convergence import why_unconverged
from bayesnn.training.options import TrainerOptions

EPOCHS, RATES = (2, 10, 40, 160), (1e-4, 1e-3, 1e-2, 0.3)
NEAR, FAR = 0.05, 0.15  # In nats.


def numbers(name, folder):
    (x, y), (x_val, y_val), _ = zoo.table(f"{name}.csv", folder, 0)
    x, y = x[:2000], y[:2000]
    std, mean = torch.std_mean(y)
    return (x, (y - mean) / std), (x_val[:500], (y_val[:500] - mean) / std)


def classes(name, folder):
    train, val, _ = zoo.table(f"tables/more/{name}.csv.gz", folder, 0, has_classes=True)
    return tuple(part[:1000] for part in train), val


def small_images(folder):
    return [(F.avg_pool2d(x, 2), y) for x, y in zoo.fashion(1500, 500, folder, 0)[:2]]


TASKS = {
    "concrete": functools.partial(numbers, "uci/concrete"),
    "energy": functools.partial(numbers, "uci/energy"),
    "phoneme": functools.partial(classes, "phoneme"),
    "fashion": small_images,
    "power": functools.partial(numbers, "uci/power"),
    "yacht": functools.partial(numbers, "uci/yacht"),
    "satellite": functools.partial(classes, "satellite"),
}


def grid(train, val):
    """The options and the history of each fit."""
    (x, y), fits = train, []
    for epochs, lr in itertools.product(EPOCHS, RATES):
        torch.manual_seed(0)
        is_numeric = y.is_floating_point()
        plain = zoo.mlp(x[0].numel(), 48, 48, 1 if is_numeric else int(y.max()) + 1)
        options = {"epochs": epochs, "lr": lr, "beta": 0.1, "batch_size": 256, "progress": False}
        options |= {"check_every": math.ceil(epochs / 4), "val_samples": 8}
        likelihood = bnn.GaussianLikelihood() if is_numeric else None
        trainer = bnn.Trainer(bnn.bayesianize(plain, init_std=0.01), likelihood, **options)
        fits.append((options, trainer.fit(train, val)))
    return fits


def verdict(last, best):
    if last["val_nll"] < best["val_nll"] + NEAR:
        return "good"
    if last["val_nll"] < best["val_nll"] + FAR:
        return "between"
    return "poor" if last["nll"] > best["nll"] + FAR else "overfitted"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    parser.add_argument("--cache", type=Path, help="a folder that keeps the histories")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    said = collections.defaultdict(list)
    for name in arguments.tasks:
        path = arguments.cache and arguments.cache / f"{name}.json"
        if path and path.exists():
            fits = json.loads(path.read_text())
        else:
            fits = grid(*TASKS[name](arguments.folder))
        if path:
            path.write_text(json.dumps(fits))
        best = min((history[-1] for _, history in fits), key=lambda last: last["val_nll"])
        for options, history in fits:
            why = why_unconverged(history, TrainerOptions(**options))
            said[verdict(history[-1], best)].append(why is not None)
    rows = [[kind, len(flags), sum(flags)] for kind, flags in sorted(said.items())]
    measure.print_table(rows, ["Fits that are", "Count", "Called unconverged"])


if __name__ == "__main__":
    main()
