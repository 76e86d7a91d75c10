"""Each method on Fashion-MNIST, by configs/fashion_best.yaml, with MNIST as the unfamiliar set.

For each seed it trains an ensemble and a mixture, as runs in --out that it resumes if they exist.
A single network is the first member, which is what `bayesnn train` gives from that seed.
"""

import argparse
import copy
import dataclasses
import functools
import itertools
from pathlib import Path

import measure
import torch

from bayesnn import evaluation, open_run
from bayesnn.cli.process import keep_freed_memory
from bayesnn.data.images.transforms import rotate
from bayesnn.data.mnist import load_images
from bayesnn.pipeline.calibrating import calibrate_run
from bayesnn.pipeline.config_file import read_config
from bayesnn.pipeline.fitting import after_training, train_member
from bayesnn.pipeline.spec import RunSpec
from bayesnn.runs.rows import read_splits
from bayesnn.runs.train import train

CONFIG = Path(__file__).parents[1] / "configs" / "fashion_best.yaml"
SIZE, DEGREES, NUM_SAMPLES = 5, 20, 20
TRAINED = {"mixture": {"components": SIZE}, "ensemble": {"method": "ensemble", "members": SIZE}}
# Each row's run, how many of its members it keeps, and its method.
ROWS = {
    "Plain": ("ensemble", 1, "plain"),
    "Plain, then its last layer": ("ensemble", 1, "laplace"),
    "Bayesian": ("mixture", 1, "bayesian"),
    "Ensemble of 5": ("ensemble", SIZE, "ensemble"),
    "Ensemble of 5, then its last layers": ("ensemble", SIZE, "laplace"),
    "Mixture of 5": ("mixture", SIZE, "bayesian"),
}
COLUMNS = {"Accuracy": ".2%", "NLL": ".4f", "AUROC": ".3f", f"NLL at {DEGREES}°": ".3f"}


def train_and_score(job):
    kind, seed, arguments = job
    torch.set_flush_denormal(True)
    keep_freed_memory()
    values = read_config(arguments.config) | TRAINED[kind]
    values |= {"seed": seed, "threads": 1, "progress": False, "device": "cpu"}
    folder = train(values, arguments.out / f"{kind}-{seed}", resume=True)
    run = open_run(folder)
    splits = read_splits(folder, run.config, run.info)
    parts = {row: rest for row, (source, *rest) in ROWS.items() if source == kind}
    return [(row, score(part_of(run, *rest, splits), splits)) for row, rest in parts.items()]


def part_of(run, count, method, splits):
    """Its first `count` networks under `method`, with their own temperature, and no widening."""
    part = dataclasses.replace(
        run, predictor=copy.deepcopy(run.predictor).for_new_groups(slice(count))
    )
    config = run.config.model_copy(update={"method": method, "components": count})
    finished = after_training(part, RunSpec.of(config), splits)
    calibrate_run(finished, splits)
    return finished


def score(fitted, splits):
    torch.manual_seed(0)
    (x, y), unfamiliar = splits.test, load_images("mnist", "test")[0]
    test, rotated, other = (
        fitted.predict(z, NUM_SAMPLES) for z in (x, rotate(x, DEGREES), unfamiliar)
    )
    return [
        (test.probs.argmax(1) == y).double().mean().item(),
        -test.log_prob(y).mean().item(),
        evaluation.ood_metrics(test.entropy, other.entropy)["auroc"],
        -rotated.log_prob(y).mean().item(),
    ]


def training_cost(out):
    """It is timed apart, as the runs share the machine."""
    torch.set_flush_denormal(True)
    keep_freed_memory()
    jobs = {kind: one_epoch(out / f"{kind}-0") for kind in TRAINED}
    seconds = measure.interleaved(jobs, torch.device("cpu"), rounds=5)
    return measure.ratio(seconds["mixture"], seconds["ensemble"])


def one_epoch(folder):
    """A job that trains the run's last network for another epoch, in memory."""
    run = open_run(folder)
    member = run.predictor.requires_grad_().members[-1]
    arguments = member, run.spec, read_splits(folder, run.config, run.info).train, None, None
    return functools.partial(
        train_member, *arguments, epochs=1, **run.method.objective(run.info.beta)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default="runs/fashion")
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    print(measure.describe(torch.device("cpu")))
    jobs = [(kind, seed, arguments) for seed in range(arguments.seeds) for kind in TRAINED]
    scores = {row: [] for row in ROWS}
    with measure.processes(arguments.processes) as pool:
        for row, values in itertools.chain.from_iterable(pool.map(train_and_score, jobs)):
            print(row, *map(format, values, COLUMNS.values()), flush=True)
            scores[row].append(values)
    measure.print_spreads(scores, COLUMNS)
    print(f"\nA Bayesian epoch, in plain ones: {training_cost(arguments.out)}")


if __name__ == "__main__":
    main()
