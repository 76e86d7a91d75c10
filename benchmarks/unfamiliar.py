"""How well each method tells unfamiliar inputs from familiar ones, by its entropy and its novelty.

Every method is calibrated twice: without a novelty score, and with one that widens it. So the rows
show what the score adds to a plain network, and what an ensemble or a posterior adds to the score.
The unfamiliar sets serve only to report: no setting was chosen on them.
"""

import argparse
import copy
from pathlib import Path

import measure
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F  # noqa: N812
import zoo
import zoo_baseline
from zoo_entries import ENTRIES, as_words, trec_vocabulary

import bayesnn as bnn
from bayesnn.cli.process import keep_freed_memory
from bayesnn.data.mnist import load_images
from bayesnn.evaluation import ood_metrics
from bayesnn.predicting.predictor import Ensemble

SIZE = 5
METHODS = "Plain", f"Ensemble of {SIZE}", "fit_posterior", "fit"


def unfamiliar_images(folder, familiar):
    photos = torch.from_numpy(np.load(folder / "photos" / "cifar100_1000.npz")["x"]) / 255
    grey = (photos @ torch.tensor([0.299, 0.587, 0.114]))[:, None]
    return {
        "MNIST": load_images("mnist", "test", str(folder))[0],
        "Photos": F.interpolate(grey, 28, mode="bilinear", antialias=True),
        "Upside down": familiar.flip(2),
    }


def unfamiliar_texts(folder, familiar):
    """Reviews are longer than questions, so a second set has the questions' own lengths."""
    reviews = pd.read_csv(folder / "text" / "film_reviews.csv").text
    words = as_words(reviews, trec_vocabulary(folder))
    is_word = familiar[torch.arange(len(words)) % len(familiar)] != 0
    return {"Film reviews": words, "Reviews, cut short": words * is_word}


UNFAMILIAR = {"cnn": unfamiliar_images, "mlp": unfamiliar_images, "transformer": unfamiliar_texts}


def trained(method, name, splits, seed, arguments):
    def plain(index):  # Each seed's ensemble has networks of its own.
        return zoo_baseline.plain(name, splits, seed + arguments.seeds * index, arguments.cache)[0]

    if method == "fit":
        return zoo.fitted(name, splits, seed, arguments.cache)[0]
    if method == "fit_posterior":
        return bnn.fit_posterior(plain(0), splits.train)
    if method == "Plain":
        return plain(0)
    likelihoods = torch.nn.ModuleList(bnn.CategoricalLikelihood() for _ in range(SIZE))
    return bnn.Predictor.of(Ensemble(map(plain, range(SIZE))), likelihoods)


def calibrated(model, splits):
    """Without a novelty score, and with one. `fit`'s own predictor is left as it is."""
    if getattr(model, "novelty", None) is None:
        widening = bnn.calibrate(model, splits.val, train_data=splits.train)
        return bnn.calibrate(model, splits.val), widening
    without = copy.deepcopy(model)
    without.novelty, without.widens = None, False
    return bnn.calibrate(without, splits.val), model


def scores(predictor, test, unfamiliar):
    """For entropy and for any novelty: the AUROCs, the NLL, the accuracy and the share flagged."""
    x, y = test
    known, *others = (predictor.predict(each) for each in (x, *unfamiliar.values()))
    clean = [-known.log_prob(y).mean().item(), (known.probs.argmax(1) == y).float().mean().item()]

    def aurocs(name):
        return [ood_metrics(getattr(known, name), getattr(p, name))["auroc"] for p in others]

    if predictor.novelty is None:
        return {"by entropy": [*aurocs("entropy"), *clean, np.nan]}
    flagged = known.unusual.float().mean().item()
    return {
        "by widened entropy": [*aurocs("entropy"), *clean, np.nan],
        "by novelty": [*aurocs("novelty"), np.nan, np.nan, flagged],
    }


def compare(name, arguments):
    results = {}
    for seed in range(arguments.seeds):
        splits = ENTRIES[name].data(arguments.data_dir, seed)
        unfamiliar = UNFAMILIAR[name](arguments.data_dir, splits.test[0])
        for method in arguments.methods:
            for predictor in calibrated(trained(method, name, splits, seed, arguments), splits):
                for score, values in scores(predictor, splits.test, unfamiliar).items():
                    print(name, seed, method, score, *(f"{x:.4f}" for x in values), flush=True)
                    results.setdefault(f"{method}, {score}", []).append(values)
    specs = [".3f"] * (len(unfamiliar) + 1) + [".1%"] * 2
    rows = [
        [row, *("" if np.isnan(x) else format(x, s) for x, s in zip(means, specs, strict=True))]
        for row, means in ((row, np.mean(values, 0)) for row, values in results.items())
    ]
    title = f"{name}: AUROC, mean of {arguments.seeds} seeds"
    measure.print_table(rows, [title, *unfamiliar, "Clean NLL", "Accuracy", "Familiar flagged"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(UNFAMILIAR), help="entries of the zoo")
    parser.add_argument(
        "--data-dir", type=Path, required=True, help="holds FashionMNIST/, MNIST/, photos/, text/"
    )
    parser.add_argument("--cache", type=Path, help="keeps trained networks, as for zoo.py")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(measure.describe(torch.device("cpu")))
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    for name in arguments.names:
        compare(name, arguments)


if __name__ == "__main__":
    main()
