"""`fit_posterior` beside laplace-torch: on the plain networks of fashion.py, and on ResNet-18."""

import argparse
import resource
import time
import warnings
from pathlib import Path

import measure
import torch
from fashion import COLUMNS, DEGREES, NUM_SAMPLES, one_epoch
from laplace import Laplace
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FakeData
from torchvision.models import resnet18
from torchvision.transforms.functional import to_tensor

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.cli.process import keep_freed_memory
from bayesnn.data.images.transforms import rotate
from bayesnn.data.mnist import load_images
from bayesnn.reports.baselines import best_temperature
from bayesnn.runs.rows import read_splits

CPU, BATCH_SIZE = torch.device("cpu"), 512
RESNET_IMAGES, RESNET_BATCH_SIZE = 1024, 8


# Each contender takes a trained model and its data, and returns a function to log-probabilities.
def plain(model, data, batch_size):
    return torch.no_grad()(lambda x: torch.cat([model(z) for z in x.split(batch_size)]))


def ours(include=None, method="draws"):
    def fit(model, data, batch_size):
        bayesian = bnn.fit_posterior(model, data, include=include)
        options = {"num_samples": NUM_SAMPLES} if method == "draws" else {}
        return lambda x: bnn.predict(bayesian, x, method=method, **options).log_probs

    return fit


def laplace_torch(structure="kron", **prediction):
    def fit(model, data, batch_size):
        posterior = Laplace(model, "classification", "last_layer", structure)
        posterior.fit(DataLoader(TensorDataset(*data), batch_size))
        posterior.optimize_prior_precision()
        return lambda x: torch.cat([posterior(z, **prediction) for z in x.split(batch_size)]).log()

    return fit


CONTENDERS = {
    "Plain": plain,
    "fit_posterior": ours(),
    "fit_posterior, dense layers": ours("*dense*"),
    "fit_posterior, dense layers, closed form": ours("*dense*", "moments"),
    "fit_posterior, all layers": ours("*"),
    "fit_posterior, all layers, closed form": ours("*", "moments"),
    "laplace-torch": laplace_torch(),
    "laplace-torch, sampled": laplace_torch(link_approx="mc", n_samples=NUM_SAMPLES),
}


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def on_fashion(folder, rows):
    """Each contender's scores, and its seconds to fit and to predict."""
    run = bnn.open_run(folder)
    splits = read_splits(folder, run.config, run.info)
    model = run.predictor.members[0].model.requires_grad_()
    parts = splits.train, splits.val, splits.test
    train, (x_val, y_val), (x, y) = (tuple(each[:rows] for each in part) for part in parts)
    shifted = rotate(x, DEGREES), load_images("mnist", "test")[0][:rows]
    epoch = min(timed(one_epoch(folder))[1] for _ in range(2))
    for name, fit in CONTENDERS.items():
        torch.manual_seed(0)
        predict, fit_seconds = timed(fit, model, train, BATCH_SIZE)
        temperature = best_temperature(predict(x_val), y_val)
        test, seconds = timed(predict, x)
        test, rotated, other = (
            bnn.ClassPrediction.from_logits([logits[None] / temperature])
            for logits in (test, *map(predict, shifted))
        )
        auroc = evaluation.ood_metrics(test.entropy, other.entropy)["auroc"]
        accuracy = (test.probs.argmax(1) == y).double().mean()
        nll, rotated_nll = (-each.log_prob(y).mean() for each in (test, rotated))
        yield name, [accuracy, nll, auroc, rotated_nll, fit_seconds / epoch, seconds]


def on_resnet(rows):
    """Seconds to fit, the peak GiB until then, and the cost of predicting. The data is random."""
    warnings.simplefilter("ignore", bnn.PosteriorWarning)
    torch.manual_seed(0)
    model, images = resnet18().eval(), torch.randn(RESNET_BATCH_SIZE, 3, 224, 224)
    data = FakeData(
        min(rows or RESNET_IMAGES, RESNET_IMAGES), num_classes=1000, transform=to_tensor
    )
    predict, seconds = timed(ours(), model, data, RESNET_BATCH_SIZE)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    baseline = plain(model, data, RESNET_BATCH_SIZE)
    jobs = {"plain": lambda: baseline(images), "posterior": lambda: predict(images)}
    rounds = measure.interleaved(jobs, CPU, rounds=15)
    return [f"{seconds:.0f}", f"{peak:.2f}", measure.ratio(rounds["posterior"], rounds["plain"])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default="runs/fashion", help="fashion.py's --out")
    parser.add_argument(
        "--rows", type=int, help="use only this many of each set, for a quick check"
    )
    arguments = parser.parse_args()
    print(measure.describe(CPU))
    torch.set_flush_denormal(True)
    keep_freed_memory()
    with measure.processes(1) as pool:  # Its peak memory is its own.
        row = pool.submit(on_resnet, arguments.rows).result()
    measure.print_table([row], ["ResNet-18's head, s", "Peak GiB", "Predicting, in plain passes"])

    scores = {name: [] for name in CONTENDERS}
    for folder in sorted(arguments.runs.glob("ensemble-*")):
        for name, values in on_fashion(folder, arguments.rows):
            scores[name].append(values)
    if not scores["Plain"]:
        parser.error(f"{arguments.runs} holds no runs; run benchmarks/fashion.py first")
    columns = {**COLUMNS, "Fitting, in epochs": ".2f", "Predicting, s": ".2f"}
    measure.print_spreads(scores, columns)


if __name__ == "__main__":
    main()
