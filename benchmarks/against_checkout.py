"""This checkout's training step, bulk prediction and table recipe, over another checkout's.

    git worktree add ../released 595e897
    (cd ../released && python setup.py build_ext --inplace)
    python benchmarks/against_checkout.py ../released
    python benchmarks/against_checkout.py ../released --only "784-1200-1200-10, Trainer"

One process cannot import both, so each has its own, and the two take turns.
"""

import argparse
import multiprocessing
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from tabulate import tabulate

CALLS = 5
# A whole fit is long, so it runs once in each of fewer rounds.
TABLE, TABLE_ROUNDS = "The table recipe, 1,000 rows", 2
jobs = {}


def start(checkout, threads, only, onednn):
    """Make the jobs with the bayesnn in `checkout`, and return the names that contain `only`."""
    sys.path.insert(0, str(checkout))
    import contenders
    import torch
    from training_step import BATCH_SIZE, CONTENDERS, make_step

    import bayesnn as bnn

    assert Path(bnn.__file__).is_relative_to(checkout)
    torch.set_num_threads(threads)
    torch.backends.mkldnn.enabled = onednn
    y = torch.randint(10, (BATCH_SIZE,))
    for network in contenders.networks_for(y.device):
        build, shape = contenders.NETWORKS[network]
        x = torch.randn(BATCH_SIZE, *shape)
        for name in "Adam on ELBOLoss", "Trainer, adam":
            if only in (title := f"{network}, {name}"):
                jobs[title] = make_step(name, CONTENDERS[name](build, y.device), x, y)
    build, shape = contenders.NETWORKS["784-400-400-10"]
    model, many = contenders.ours(build)[0], torch.randn(2000, *shape)
    jobs["Bulk prediction"] = lambda: bnn.predict(model, many, num_samples=4)

    class Subclass(torch.nn.Sequential):
        """Of a user's own class, which might mix the rows."""

    pooled = bnn.BayesianConv2d(1, 16, 3), torch.nn.ReLU(), torch.nn.AvgPool2d(26)
    cnn = Subclass(*pooled, torch.nn.Flatten(), bnn.BayesianLinear(16, 10))
    images = torch.randn(1000, 1, 28, 28)
    jobs["Bulk prediction, a user's CNN"] = lambda: bnn.predict(cnn, images, num_samples=4)
    if only in TABLE:
        jobs[TABLE] = table_job()
    return [name for name in jobs if only in name]


def table_job():
    from bayesnn.sklearn import BayesianRegressor

    rows = np.random.default_rng(0).normal(size=(1000, 9))
    features, target = (
        rows[:, 1:],
        np.sin(2 * rows[:, 1]) + rows[:, 2] * rows[:, 3] + rows[:, 0] / 3,
    )
    BayesianRegressor(epochs=1, progress=False).fit(features, target)
    return lambda: BayesianRegressor(progress=False).fit(features, target)


def seconds_of(name):
    if name != TABLE:
        jobs[name]()  # The other process has had the caches.
    started = time.perf_counter()
    for _ in range(1 if name == TABLE else CALLS):
        jobs[name]()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--restarts", type=int, default=4, help="a process's luck lasts its life")
    parser.add_argument("--only", default="", help="time the jobs whose names contain this")
    parser.add_argument("--no-onednn", action="store_true", help="turn torch's oneDNN off in both")
    arguments = parser.parse_args()
    options = arguments.threads, arguments.only, not arguments.no_onednn
    checkouts = Path(__file__).resolve().parents[1], arguments.checkout.resolve()
    ratios, spawn = defaultdict(list), multiprocessing.get_context("spawn")
    for _ in range(arguments.restarts):
        with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as other:
            pairs = zip((ours, other), checkouts, strict=True)
            starts = [process.submit(start, checkout, *options) for process, checkout in pairs]
            names, _ = (started.result() for started in starts)
            if not names:
                parser.error(f"no job's name contains {arguments.only!r}")
            short = [name for name in names if name != TABLE]
            for name in short * arguments.rounds + [TABLE] * TABLE_ROUNDS * (TABLE in names):
                new, old = (process.submit(seconds_of, name).result() for process in (ours, other))
                ratios[name].append(new / old)
    rows = [[name, *np.percentile(values, [50, 25, 75])] for name, values in ratios.items()]
    print(tabulate(rows, ["", "Median cost", "Lower quartile", "Upper"], "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
