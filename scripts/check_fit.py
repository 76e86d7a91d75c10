"""`fit`, moments and novelty on a device, beside the CPU's results. `gpu_check.py` runs it."""

import argparse
import copy

import torch
from torch import nn

import bayesnn as bnn
from bayesnn.data.mnist import load_images


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.MaxPool2d(4), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    predictor = bnn.fit(
        model, load_images("mnist-sample", "train"), progress=False, **vars(options)
    )
    print(*predictor.notes, sep="\n")
    (x, y), (clothes, _) = (
        load_images(f"{name}-sample", "test") for name in ("mnist", "fashion-mnist")
    )

    def predict(predictor, inputs, **how):
        return bnn.predict(predictor, inputs, **how).to("cpu")

    def distance(one, other):
        return (one.probs - other.probs).abs().sum(1).mean() / 2

    moments = predict(predictor, x, method="moments")
    draws = predict(predictor, x, num_samples=128, seed=0)
    on_cpu = predict(copy.deepcopy(predictor).cpu(), x, method="moments")
    # Each figure, and the least and the most that it may be.
    checks = {
        "accuracy": ((moments.probs.argmax(1) == y).float().mean(), 0.9, 1),
        "moments' distance from 128 draws": (distance(moments, draws), 0, 0.01),
        "their distance from the CPU's": (distance(moments, on_cpu), 0, 0.002),
        "novelty's difference from the CPU's": (
            (moments.novelty - on_cpu.novelty).abs().mean(),
            0,
            0.02,
        ),
        "share of digits flagged": (moments.unusual.float().mean(), 0.01, 0.12),
        "share of clothes flagged": (predict(predictor, clothes).unusual.float().mean(), 0.8, 1),
    }
    for name, (figure, _, _) in checks.items():
        print(f"{name}: {figure:.4f}")
    if failed := [
        name for name, (figure, low, high) in checks.items() if not low <= figure <= high
    ]:
        raise SystemExit(f"out of range: {', '.join(failed)}")


if __name__ == "__main__":
    main()
