"""`fit` against a tuned, calibrated plain network, on a zoo of ordinary networks and data.

Both get the same rows, epochs and batch size. The plain network's AdamW settings and best epoch
were tuned for each entry, and `fit` has one set of defaults for all. Its cost is the whole call's,
over that of the plain network's training steps alone, in CPU time on one thread.
"""

import argparse
import time
from pathlib import Path

import measure
import numpy as np
import torch
import zoo_baseline
from zoo_entries import ENTRIES, HELD_BACK

import bayesnn as bnn
from bayesnn.cli.process import keep_freed_memory


def fitted(name, splits, seed, cache=None):
    """`fit`'s predictor for the entry, and the CPU seconds that it took."""
    entry, folder = ENTRIES[name], cache and cache / f"{name}-fit-seed{seed}"
    model = entry.build(seed)
    if folder and (folder / "seconds.txt").exists():
        return bnn.load(folder, model=model), float((folder / "seconds.txt").read_text())
    options = {"epochs": entry.epochs, "batch_size": entry.batch_size, "progress": False}
    started = time.process_time()
    predictor = bnn.fit(
        model, splits.train, val_data=splits.val, seed=seed, device="cpu", **options
    )
    seconds = time.process_time() - started
    if folder:
        bnn.save(predictor, folder)
        (folder / "seconds.txt").write_text(str(seconds))
    return predictor, seconds


def nll(predictor, x, y):
    return -predictor.predict(x).log_prob(y).mean().item()


def compare(name, seed, arguments):
    """The plain network's NLL, `fit`'s, and `fit`'s cost. A regression's targets have std 1."""
    splits = zoo_baseline.standardised(ENTRIES[name].data(arguments.data_dir, seed))
    rows = getattr(splits, arguments.rows)
    model, _, plain_seconds = zoo_baseline.plain(name, splits, seed, arguments.cache)
    predictor, seconds = fitted(name, splits, seed, arguments.cache)
    scores = nll(bnn.calibrate(model, splits.val), *rows), nll(predictor, *rows)
    print(name, seed, *(f"{x:.4f}" for x in scores), f"{seconds:.1f} s", predictor.method)
    return *scores, seconds / plain_seconds, rows[1].is_floating_point()


def summary(name, results):
    plain, ours, cost, is_regression = np.transpose(results)
    gaps, spec = (
        (ours - plain, "+.3f") if is_regression[0] else ((ours - plain) / plain.mean(), "+.1%")
    )
    error = gaps.std(ddof=len(gaps) > 1) / np.sqrt(len(gaps))
    return [
        name + " (held back)" * (name in HELD_BACK),
        ENTRIES[name].epochs,
        f"{plain.mean():.3f}",
        f"{ours.mean():.3f}",
        f"{gaps.mean():{spec}} ± {error:{spec[1:]}}",
        f"{np.median(cost):.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ENTRIES), help="entries; all by default")
    parser.add_argument(
        "--data-dir",
        type=Path,
        required=True,
        help="holds FashionMNIST/, uci/, tables/more/, text/ and photos/",
    )
    parser.add_argument("--cache", type=Path, help="keeps trained networks; empty it to fit again")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", choices=["val", "test"], default="test", help="the rows to score")
    parser.add_argument("--tune", action="store_true", help="search for the baseline's settings")
    arguments = parser.parse_args()
    print(measure.describe(torch.device("cpu")))
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    if arguments.tune:
        for name in arguments.names:
            splits = ENTRIES[name].data(arguments.data_dir, 0)
            print("Best:", name, *zoo_baseline.tune(name, splits, arguments.cache))
        return
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports for seconds.
    rows = [
        summary(name, [compare(name, seed, arguments) for seed in range(arguments.seeds)])
        for name in arguments.names
    ]
    headers = "Entry", "Epochs", "Plain NLL", "fit's NLL", "Gap ± standard error", "fit's cost"
    measure.print_table(rows, headers)


if __name__ == "__main__":
    main()
