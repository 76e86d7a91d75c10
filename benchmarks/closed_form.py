"""The Laplace posterior's closed form beside its draws, on the default CNN: distance and cost.

The reference is many draws of the linearised network, so its own error adds to both distances.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import measure
import numpy as np
import onnxruntime
import torch
from zoo_baseline import plain
from zoo_entries import ENTRIES

import bayesnn as bnn
from bayesnn.cli.process import keep_freed_memory

CPU, BATCH_SIZE, NUM_DRAWS, CALIBRATION_ROWS = torch.device("cpu"), 64, 32, 1000
LAYERS = {"last": None, "dense": "dense*", "all": "*"}
DISTANCES = {
    "Total variation, 32 draws": ".4f",
    "Closed form": ".4f",
    "Epistemic kept, 32 draws": ".1%",
    "Closed form ": ".1%",
}


def distances(model, x, num_draws):
    exact = bnn.predict(model, x, num_samples=num_draws, seed=0)
    both = (
        bnn.predict(model, x, num_samples=NUM_DRAWS, seed=1),
        bnn.predict(model, x, method="moments"),
    )
    variations = [(each.probs - exact.probs).abs().sum(1).mean() / 2 for each in both]
    return [*variations, *(each.epistemic.sum() / exact.epistemic.sum() for each in both)]


def in_plain_passes(jobs, calls):
    seconds = measure.interleaved(jobs, CPU, rounds=7, calls=calls)
    baseline = seconds.pop("plain")
    return [measure.ratio(each, baseline) for each in seconds.values()]


@torch.no_grad()
def costs_in_torch(network, model, predictors, x):
    jobs = {"plain": network, "draws": functools.partial(bnn.predict, model), **predictors}
    jobs = {name: functools.partial(job, x) for name, job in jobs.items()}
    peaks = [f"{measure.peak_megabytes(jobs[name], CPU):.0f}" for name in ("draws", "moments")]
    return [*in_plain_passes(jobs, calls=1), *peaks]


def costs_in_onnx(network, predictors, x):
    options, jobs = onnxruntime.SessionOptions(), {}
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.onnx") for name in ("plain", *predictors)}
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(network, (x[:2],), paths["plain"], dynamic_shapes=shapes, verbose=False)
        for name, predictor in predictors.items():
            bnn.export_onnx(predictor, paths[name], x[:5])
        for name, path in paths.items():
            session = onnxruntime.InferenceSession(path, options)
            feed = {session.get_inputs()[0].name: x[:1].numpy()}
            jobs[name] = functools.partial(session.run, None, feed)
    return in_plain_passes(jobs, calls=100)


def predictors_of(model, splits):
    val, train = ([each[:CALIBRATION_ROWS] for each in part] for part in (splits.val, splits.train))
    return {
        "moments": bnn.Predictor(model, method="moments"),
        "novelty": bnn.calibrate(model, tuple(val), train_data=tuple(train)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, required=True, help="holds FashionMNIST/")
    parser.add_argument("--cache", type=Path, help="keeps the trained networks, as for zoo.py")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=10_000, help="that the posterior is fitted on")
    parser.add_argument("--draws", type=int, default=1024, help="in the reference; 0 skips it")
    parser.add_argument("--no-costs", action="store_true")
    arguments = parser.parse_args()
    print(measure.describe(CPU))
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    scores, in_torch, in_onnx = {name: [] for name in arguments.layers}, [], []
    for seed in range(arguments.seeds):
        splits = ENTRIES["cnn"].data(arguments.data_dir, seed)
        network = plain("cnn", splits, seed, arguments.cache).model
        data, x = (
            tuple(each[: arguments.rows] for each in splits.train),
            splits.test[0][:BATCH_SIZE],
        )
        for name in arguments.layers:
            model = bnn.fit_posterior(network, data, include=LAYERS[name])
            if arguments.draws:
                scores[name].append(np.array(distances(model, x, arguments.draws)))
            if seed == 0 and not arguments.no_costs:
                predictors = predictors_of(model, splits)
                in_torch.append([name, *costs_in_torch(network, model, predictors, x)])
                if name != "all":  # Convolutions need autograd, which does not export.
                    in_onnx.append([name, *costs_in_onnx(network, predictors, x)])
    if arguments.draws:
        measure.print_spreads(scores, DISTANCES)
    forms, peaks = ["Closed form", "With novelty"], ["Peak MiB, draws", "Closed form"]
    measure.print_table(in_torch, ["Plain passes, torch, batch 64", "32 draws", *forms, *peaks])
    measure.print_table(in_onnx, ["Plain passes, ONNX Runtime, batch 1", *forms])


if __name__ == "__main__":
    main()
