"""The objects in format_1_posteriors/: results of `fit_posterior`, mixtures, and their runs.

That folder is this module's output in the release that added them:
`python -m tests.recipes.saved_posteriors`. Never regenerate it.
"""

import copy
import os
import tempfile
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import bayesnn as bnn
from bayesnn.cli import main
from bayesnn.laplace import curvature
from tests.recipes.saved_objects import LABELS, X, outputs, predictions, run_outputs

FOLDER = Path(__file__).with_name("format_1_posteriors").resolve()
MODELS = "full", "full_linearized", "kronecker", "kronecker_linearized", "mixture"
RUNS = {"laplace": ["--method=laplace", "--include=*"], "mixture": ["--beta=0.5"]}


def build(name):
    if name == "mixture":
        return bnn.Mixture(bnn.BayesianLinear(4, 3, init_std=0.1) for _ in range(2))
    limit = curvature._MAX_FULL_VALUES
    curvature._MAX_FULL_VALUES = limit if name.startswith("full") else 0
    plain = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 3))
    try:
        return bnn.fit_posterior(plain, (X, LABELS), include="*" if "_" in name else None)
    finally:
        curvature._MAX_FULL_VALUES = limit


def _save_all():
    FOLDER.mkdir()
    torch.manual_seed(0)
    expected = {}
    for name in MODELS:
        model = build(name)
        predictor = bnn.Predictor(model, num_samples=2)
        torch.save([model, predictor], FOLDER / f"{name}.pt")
        torch.save(model.state_dict(), FOLDER / f"{name}_state.pt")
        expected[name] = outputs(copy.deepcopy(model), X), predictions(predictor)
    os.chdir(tempfile.mkdtemp())
    pd.DataFrame(X.numpy(), columns=list("abcy")).to_csv("t.csv", index=False)
    flags = "--data=t.csv --target=y --components=2 --hidden=2 --epochs=2 --noise=constant"
    for name, more in RUNS.items():
        main(["train", *flags.split(), *more, "--threads=1", f"--out={FOLDER / name}"])
        expected[f"{name} run"] = run_outputs(bnn.open_run(FOLDER / name))
    torch.save(expected, FOLDER / "expected.pt")


if __name__ == "__main__":
    _save_all()
