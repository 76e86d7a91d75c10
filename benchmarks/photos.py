"""A Bayesian head on a frozen backbone, beside logistic regression on the same features.

The features are computed once, and each seed splits them anew. AUROC is on the second half of the
unfamiliar photos, as the defaults were chosen on the first. A second round trains on half of the
classes, and takes the other half as unfamiliar.
"""

import argparse
import time
from pathlib import Path

import measure
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F  # noqa: N812
from sklearn.linear_model import LogisticRegression

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.cli.process import keep_freed_memory
from bayesnn.data.images.backbones import Backbone, Extractor
from bayesnn.data.images.dataset import Images
from bayesnn.data.images.photos import features_of_array
from bayesnn.data.splitting import split_images
from bayesnn.data.tables.targets import read_targets
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import OWN_DATA_VAL_FRACTION, defaults_for
from bayesnn.pipeline.fitting import fit_run
from bayesnn.pipeline.spec import RunSpec
from bayesnn.reports.baselines import best_temperature
from bayesnn.saving.legacy.photos import NearestPhotos

COLUMNS = {"Accuracy": ".2%", "NLL": ".3f", "AUROC, entropy": ".3f", "AUROC, own score": ".3f"}
FLAG_COLUMNS = {"AUROC": ".3f", "Familiar flagged": ".1%", "Unfamiliar flagged": ".1%"}


def logistic(splits, scaled):
    """From features to calibrated logits, at the penalty with the best validation NLL."""
    (x, y), (x_val, y_val) = splits.train, splits.val

    def fit(strength):
        model = LogisticRegression(C=strength, max_iter=300).fit(scaled(x), y)

        def logits(features):
            return torch.from_numpy(model.decision_function(scaled(features))).float()

        temperature = best_temperature(logits(x_val), y_val)
        return lambda features: logits(features) / temperature

    return min(map(fit, np.logspace(-3, 0, 7)), key=lambda f: F.cross_entropy(f(x_val), y_val))


def methods(run, splits):
    """Each takes features to a prediction, and to the method's own uncertainty score."""

    def with_energy(logits):
        return lambda x: (
            bnn.ClassPrediction.from_logits([logits(x)[None]]),
            -logits(x).logsumexp(1),
        )

    mean, std = splits.train[0].mean(0), splits.train[0].var(0).mean().sqrt()
    yield "Logistic regression", with_energy(logistic(splits, lambda x: (x - mean) / std))
    yield (
        "On centred features of one length",
        with_energy(logistic(splits, lambda x: 16 * F.normalize(x - mean))),
    )

    def with_epistemic(head):
        return lambda x: ((prediction := head.predictor(x)), prediction.epistemic)

    yield "Bayesian head, not widened", with_epistemic(run.without_novelty())
    yield "Bayesian head", with_epistemic(run)


def detectors(run, splits):
    """Each takes features to a score and a flag."""
    nearest = NearestPhotos(run.without_novelty(), splits)
    yield (
        "Novelty",
        lambda x: ((prediction := run.predict(x)).novelty, prediction.unusual),
    )
    yield "Nearest photos, or epistemic", lambda x: (nearest.distances(x), nearest.flags(x))


def compare(features, labels, unfamiliar, backbone, seeds):
    targets, scores, flags = pd.DataFrame({"class": labels}, dtype=object), {}, {}
    for seed in range(seeds):
        options = {"seed": seed, "split_seed": seed, "val_fraction": OWN_DATA_VAL_FRACTION}
        config = RunConfig.parse(options | {"data": "photos", "progress": False})
        images = Images(features, read_targets(targets, "point", config), None, backbone)
        splits = split_images("photos", images, config)
        x, y = splits.test
        run = fit_run(RunSpec.of(config.settled(defaults_for(config, splits), {})), splits)
        for name, method in methods(run, splits):
            (familiar, score), (other, other_score) = method(x), method(unfamiliar)
            metrics = evaluation.classification_metrics(familiar.probs, y)
            pairs = (familiar.entropy, other.entropy), (score, other_score)
            aurocs = [evaluation.ood_metrics(*pair)["auroc"] for pair in pairs]
            scores.setdefault(name, []).append([metrics["accuracy"], metrics["nll"], *aurocs])
        for name, detect in detectors(run, splits):
            both_scores, both_flags = zip(detect(x), detect(unfamiliar), strict=True)
            shares = [each.double().mean().item() for each in both_flags]
            auroc = evaluation.ood_metrics(*both_scores)["auroc"]
            flags.setdefault(name, []).append([auroc, *shares])
    measure.print_spreads(scores, COLUMNS)
    measure.print_spreads(flags, FLAG_COLUMNS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("familiar", type=Path, help="an .npz with x and y")
    parser.add_argument("unfamiliar", type=Path, help="an .npz with x")
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--photos", type=int, help="use only this many familiar ones")
    arguments = parser.parse_args()
    print(measure.describe(torch.device("cpu")))
    keep_freed_memory()
    extractor, started = Extractor(Backbone(name=arguments.backbone)), time.perf_counter()
    data, others = np.load(arguments.familiar), np.load(arguments.unfamiliar)["x"]
    features = features_of_array(extractor, data["x"][: arguments.photos], 255)
    print(f"Features of {len(features):,} photos: {time.perf_counter() - started:.0f} s")
    unfamiliar = features_of_array(extractor, others[len(others) // 2 :], 255)
    labels, options = data["y"][: arguments.photos], (extractor.backbone, arguments.seeds)
    compare(features, labels, unfamiliar, *options)
    is_kept = np.isin(labels, np.unique(labels)[::2])
    compare(features[is_kept], labels[is_kept], features[~is_kept], *options)


if __name__ == "__main__":
    main()
