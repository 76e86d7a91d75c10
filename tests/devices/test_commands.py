"""The commands and the estimators. At `--device auto`, they pick the pretend GPU."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch.testing import assert_close

import bayesnn as bnn
from tests.devices import pretend
from tests.devices.helpers import LABELS, REALS, X, assert_as_on_cpu
from tests.helpers import write_photos

TABLE = "--target y --epochs 2"
IMAGES = "images.npz --epochs 1 --channels 4 4 4 --hidden 8"
RUNS = {
    "numbers": f"numbers.csv {TABLE}",
    "classes": f"classes.csv {TABLE}",
    "positive": f"positive.csv {TABLE} --components 2",
    "student": f"numbers.csv {TABLE} --model mlp --likelihood student-t",
    "counts": f"counts.csv {TABLE} --components 2 --likelihood negative-binomial",
    "amounts": f"amounts.csv {TABLE} --components 2",
    "table_laplace": f"numbers.csv {TABLE} --model mlp --method laplace",
    "images": f"{IMAGES} --norm group --augment 1 --overlay 0.1 --calibrate",
    "plain": f"{IMAGES} --method plain",
    "dropout": f"{IMAGES} --method dropout",
    "ensemble": f"{IMAGES} --method ensemble",
    "laplace": f"{IMAGES} --method laplace",
    "mixture": f"{IMAGES} --components 2 --optimizer natural",
    "bf16": f"{IMAGES} --precision bf16 --norm batch",
    "flipout": f"{IMAGES} --estimator flipout --conv-estimator local --prior mixture",
    "photos": "photos --epochs 2",
}
NUM_DRAWS = 64


@pytest.fixture(autouse=True)
def _data():
    generator, size = np.random.default_rng(0), 100
    a, noise = generator.normal(size=(2, size))
    table = pd.DataFrame({"a": a, "b": generator.choice(list("xyz"), size)})
    targets = {
        "numbers": a + noise / 4,
        "classes": np.where(a + noise > 0, "u", "v"),
        "positive": np.exp(1.5 * a + noise / 4),
        "counts": generator.poisson(np.exp(a + 1)),
        "amounts": np.exp(a + 1.5 * noise) * (np.arange(size) % 2),
    }
    for name, y in targets.items():
        table.assign(y=y).to_csv(f"{name}.csv", index=False)
    images = generator.integers(0, 255, (size, 12, 12), dtype=np.uint8)
    np.savez("images.npz", x=images, y=generator.integers(0, 3, size))


@pytest.fixture
def on_device(cli):
    def run(line):
        with pretend.counting() as counts:
            cli(*line.split())
        assert counts.calls, "nothing ran on the device"

    return run


def assert_predicts_as_the_cpu(run, inputs, on_device, cli):
    command = f"predict {run} {inputs} --conformal --level 0.8 --num-samples {NUM_DRAWS}"
    on_device(f"{command} --out device.csv")
    cli(*f"{command} --out cpu.csv --device cpu".split())
    actual, expected = pd.read_csv("device.csv"), pd.read_csv("cpu.csv")
    assert list(actual) == list(expected)
    # The variance of a probability over the draws is at most half the mutual information.
    error = np.sqrt((actual.epistemic + expected.epistemic) / NUM_DRAWS)
    for name in [name for name in actual if name.startswith("prob_")] or ["prediction"]:
        assert ((actual[name] - expected[name]).abs() <= 5 * error + 1e-4).all()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_trains_and_then_predicts_on_either_device(name, on_device, cli):
    if name == "photos":
        write_photos("photos")
    on_device(f"train --data {RUNS[name]} --out run")
    assert_predicts_as_the_cpu("run", RUNS[name].split()[0], on_device, cli)


@pytest.mark.parametrize("name", ["numbers", "images"])
def test_evaluate_agrees_with_the_saved_run_on_the_cpu(name, on_device, cli):
    cli(*f"train --data {RUNS[name]} --out run --device cpu".split())
    on_device("evaluate run")
    actual = json.loads(Path("run/metrics.json").read_text())
    cli("evaluate", "run", "--device=cpu")
    expected = json.loads(Path("run/metrics.json").read_text())
    assert actual.keys() == expected.keys()
    assert actual["nll"] == pytest.approx(expected["nll"], abs=0.05)


def test_a_run_resumes_on_the_other_device(on_device, cli):
    histories = []
    for run, first in ("cpu", "cpu"), ("mixed", "mps"):
        cli(*f"train --data {RUNS['plain']} --out {run} --device {first}".split())
        for epochs, device in (2, "cpu"), (3, first):
            cli(*f"train --resume --out {run} --epochs {epochs} --device {device}".split())
        histories.append(pd.read_csv(f"{run}/history.csv")[["nll", "val_nll"]].to_numpy())
    assert len(histories[0]) == 3
    assert_close(*histories, rtol=1e-3, atol=0)


def test_fit_posterior(on_device, cli):
    cli(*f"train --data {RUNS['plain']} --out plain --device cpu".split())
    on_device("fit-posterior plain --out run")
    assert_predicts_as_the_cpu("run", "images.npz", on_device, cli)


@pytest.mark.parametrize("data", ["images.npz --kernel-sizes 3", "classes.csv --target y"])
def test_certify_states_the_saved_models_kl(data, on_device):
    on_device(f"certify --data {data} --epochs 1 --prior-epochs 1 --num-passes 2 --out run")
    certificate = json.loads(Path("run/certificate.json").read_text())
    kl = bnn.kl_divergence(bnn.load("run").double()).item()
    assert certificate["kl"] == pytest.approx(kl)


def test_a_run_opens_and_predicts_on_the_cpu_under_a_default_device(cli, device):
    cli(*f"train --data {RUNS['student']} --out run --device cpu".split())

    def job(place):
        with place:
            run = bnn.open_run("run")
            return run.predict(run.schema.encode(pd.read_csv("numbers.csv")))

    assert assert_as_on_cpu(job, device).means.is_cpu


@pytest.mark.parametrize("kind", ["Regressor", "Classifier"])
def test_an_estimator_learns_even_under_a_default_device(kind, device):
    from bayesnn import sklearn

    estimator = getattr(sklearn, f"Bayesian{kind}")(device="mps", epochs=20, random_state=0)
    x, y = X.numpy(), (REALS[:, 0] if kind == "Regressor" else LABELS).numpy()
    with pretend.counting() as counts, device:
        assert estimator.fit(x, y).score(x, y) > 0.7
        estimator.conformalize(x, y)
        bounds = estimator.predict_interval if kind == "Regressor" else estimator.predict_set
        assert len(bounds(x)) == len(x)
    assert counts.calls
