"""Moments against draws: how close they come to the exact prediction, and what they cost.

Each network is trained twice: tempered, by `fit`, and by the true ELBO with Bayesian biases. The
exact prediction is that of many draws, on test rows. Nothing is fitted to make the moments agree
with it, except in the columns marked "scaled", where validation rows chose a scale as in `fit`.
Costs are in plain passes on one thread, and include the novelty score.
"""

import argparse
import math
import tempfile
from pathlib import Path

import measure
import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F  # noqa: N812
import zoo_baseline
from torch import nn
from zoo_entries import ENTRIES, NUM_WORDS, default_cnn, mean_over_words

import bayesnn as bnn
from bayesnn.cli.process import keep_freed_memory
from bayesnn.likelihoods import Prediction
from bayesnn.predicting.agreement import choose_method
from bayesnn.predicting.calibrate import learn_familiar

NUM_ROWS, NUM_DRAWS, BATCH_SIZE = 128, 384, 64


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(NUM_WORDS, 48, padding_idx=0), nn.Linear(48, 64)
        self.head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 6))

    def forward(self, words):
        return self.head(mean_over_words(F.gelu(self.mix(self.words(words))), words))


NETWORKS = {
    "cnn": ENTRIES["mlp"]._replace(network=default_cnn, epochs=5, lr=3e-3),
    "residual": ENTRIES["residual"]._replace(epochs=5, lr=1e-2),
    "mlp": ENTRIES["mlp"]._replace(epochs=8, lr=3e-3),
    "kin8nm": ENTRIES["kin8nm"]._replace(epochs=15, lr=1e-2),
    "words": ENTRIES["lstm"]._replace(network=Words, epochs=8, lr=1e-2),
}


def trained(entry, splits, seed, is_tempered):
    """A Bayesian model and its likelihood, not calibrated."""
    options = {"epochs": entry.epochs, "batch_size": entry.batch_size, "seed": seed}
    options |= {"progress": False, "device": "cpu"}
    if is_tempered:
        predictor = bnn.fit(entry.build(seed), splits.train, val_data=splits.val, **options)
        return predictor.model, predictor.likelihood
    model = bnn.bayesianize(entry.build(seed), prior=bnn.GaussianPrior(std=0.3), init_std=0.02)
    is_number = splits.train[1].is_floating_point()
    likelihood = bnn.GaussianLikelihood(0.3) if is_number else bnn.CategoricalLikelihood()
    bnn.Trainer(model, likelihood, lr=entry.lr, **options).fit(splits.train)
    return model, likelihood


def centre(prediction):
    return prediction.probs / 2 if hasattr(prediction, "probs") else prediction.mean


def distance(a, b):
    """The total variation for classes, and the difference of the means for numbers."""
    return (centre(a) - centre(b)).abs().sum(1).mean().item()


def agreement(model, likelihood, splits):
    """Errors over those of 32 draws, and shares of the epistemic uncertainty."""
    x, predictor = splits.test[0][:NUM_ROWS], bnn.Predictor.of(model, likelihood)
    groups = [predictor.predict(x, 32, seed=seed) for seed in range(NUM_DRAWS // 32)]
    exact = Prediction.pool(groups)
    # The groups are part of the reference, which makes them look a little closer than they are.
    of_draws = np.mean([distance(each, exact) for each in groups]) / math.sqrt(1 - 1 / len(groups))
    unscaled = predictor.predict(x, method="moments")
    choose_method(predictor, splits.val[0].split(BATCH_SIZE))
    scores = [of_draws]
    for moments in unscaled, predictor.predict(x, method="moments"):
        share = moments.epistemic.sum() / exact.epistemic.sum()
        scores += [distance(moments, exact) / of_draws, share.item()]
    return [*scores, predictor.method == "moments"]


def compare_with_draws(names, arguments):
    scores = {}
    for name in names:
        for seed in range(arguments.seeds):
            splits = zoo_baseline.standardised(NETWORKS[name].data(arguments.data_dir, seed))
            for label, is_tempered in ("tempered", True), ("ELBO", False):
                row = agreement(*trained(NETWORKS[name], splits, seed, is_tempered), splits)
                scores.setdefault(f"{name}, {label}", []).append(row)
                print(name, label, seed, *(f"{value:.3g}" for value in row), flush=True)
    columns = {"32 draws' error": ".4f", "Error over that": ".2f", "Epistemic kept": ".0%"}
    columns |= {"Error, scaled": ".2f", "Kept, scaled": ".0%", "Chosen": ".0%"}
    measure.print_spreads(scores, columns)


def for_cost(name, data_dir):
    """A plain network and labelled rows. The weights do not change the cost, so they are random."""
    if name == "resnet18":
        import timm

        rows = torch.randn(4 * BATCH_SIZE, 3, 64, 64), torch.randint(10, (4 * BATCH_SIZE,))
        return timm.create_model("resnet18", num_classes=10).eval(), rows
    x, y = zoo_baseline.standardised(NETWORKS[name].data(data_dir, 0)).val
    return NETWORKS[name].build(0).eval(), (x[:512], y[:512])


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_jobs(plain, predictor, x, folder):
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    options = {"input_names": ["inputs"], "dynamic_shapes": dynamic, "verbose": False}
    torch.onnx.export(plain, (x[:2],), folder / "plain.onnx", **options)
    bnn.export_onnx(predictor, folder / "moments.onnx", x[:2])
    sessions = {name: session_of(folder / f"{name}.onnx") for name in ("plain", "moments")}
    row = {"inputs": x[:1].numpy()}
    return {
        name: lambda session=session: session.run(None, row) for name, session in sessions.items()
    }


@torch.no_grad()
def costs(name, arguments):
    plain, (x, y) = for_cost(name, arguments.data_dir)
    likelihood = bnn.GaussianLikelihood(0.3, learn_noise=False) if y.is_floating_point() else None
    model = bnn.bayesianize(plain, init_std=0.01)
    bare, predictor = (bnn.Predictor(model, likelihood, method="moments") for _ in range(2))
    batches = list(zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))
    learn_familiar(predictor, batches[1:], [batches[0][0]])
    predictor.widens, x = True, x[:BATCH_SIZE]
    jobs = {"plain": lambda: plain(x), "bare": lambda: bare(x), "moments": lambda: predictor(x)}
    cpu, is_large = torch.device("cpu"), name == "resnet18"
    eager = measure.interleaved(jobs, cpu, rounds=3 if is_large else 15, calls=1 if is_large else 3)
    with tempfile.TemporaryDirectory() as folder:
        exported = measure.interleaved(onnx_jobs(plain, predictor, x, Path(folder)), cpu, 30, 5)
    return [
        name,
        f"{1e3 * np.median(eager['plain']):.2f}",
        measure.ratio(eager["bare"], eager["plain"]),
        measure.ratio(eager["moments"], eager["plain"]),
        f"{1e3 * np.median(exported['plain']):.3f}",
        measure.ratio(exported["moments"], exported["plain"]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["agreement", "cost"])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NETWORKS)}, and resnet18 for cost")
    parser.add_argument(
        "--data-dir", type=Path, required=True, help="holds FashionMNIST/, uci/ and text/"
    )
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if (
        arguments.measure == "agreement"
    ):  # Only the training gains; the costs are as a user has them.
        keep_freed_memory()
        torch.set_flush_denormal(True)
    print(measure.describe(torch.device("cpu")))
    if arguments.measure == "agreement":
        compare_with_draws(arguments.names or list(NETWORKS), arguments)
        return
    rows = [costs(name, arguments) for name in arguments.names or [*NETWORKS, "resnet18"]]
    headers = ["Network", f"Plain ms, batch {BATCH_SIZE}", "Moments", "With novelty"]
    measure.print_table(rows, [*headers, "ONNX plain ms, batch 1", "ONNX, with novelty"])


if __name__ == "__main__":
    main()
