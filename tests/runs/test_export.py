"""ONNX files, run in ONNX Runtime."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributions import Distribution, Laplace
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import ROOT, comments, mlp

pytestmark = pytest.mark.slow
onnxruntime = pytest.importorskip("onnxruntime")


def served(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    actual = session.run(None, {name: each.numpy() for name, each in inputs.items()})
    return {
        o.name: torch.from_numpy(each)
        for o, each in zip(session.get_outputs(), actual, strict=True)
    }


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), bnn.BayesianLinear(4, 3, init_std=0.5)

    def forward(self, ids, mask):
        return self.head((self.embedding(ids) * mask[..., None]).sum(1))


def test_a_predictor_keeps_its_draws_for_any_batch_and_length():
    predictor = bnn.Predictor(Tokens(), num_samples=3)
    bnn.export_onnx(
        predictor, "model.onnx", {"mask": torch.ones(1, 4).long(), "ids": torch.ones(1, 4).long()}
    )
    for shape in (1, 2), (7, 9):
        inputs = {"ids": torch.randint(9, shape), "mask": torch.randint(2, shape)}
        expected = predictor(inputs)._asdict()
        del expected["log_probs"]
        assert_close(served("model.onnx", **inputs), expected)


@pytest.mark.parametrize(
    "likelihood",
    [bnn.StudentTLikelihood(scale=1), lambda output: Laplace(output, 2.0)],
    ids=["t", "custom"],
)
def test_distributions_that_validate_their_arguments(likelihood, monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)
    predictor = bnn.Predictor(bnn.BayesianLinear(4, 1, init_std=0.5), likelihood, num_samples=2)
    x = torch.randn(7, 4)
    bnn.export_onnx(predictor, "model.onnx", x)
    names = "mean", "std", "aleatoric", "epistemic"
    assert_close(served("model.onnx", inputs=x), {k: getattr(predictor(x), k) for k in names})
    with pytest.raises(ValueError, match="scale"):
        Laplace(0.0, -1.0)


def test_a_table_is_served_by_the_documented_code_without_bayesnn(cli, tmp_path):
    rng, count = np.random.default_rng(0), 200
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=count), "D")
    frame = pd.DataFrame({"area": 1e6 + rng.normal(size=count), "sold": days.strftime("%Y-%m-%d")})
    frame["district"] = rng.choice(["Old  Town", "harbour", "7", ""], count)
    frame["price"] = np.exp(8 + frame["area"] - 1e6 + 0.3 * rng.normal(size=count))
    frame["note"] = [text.title() for text in comments(frame["price"] > frame["price"].median())]
    frame.loc[::5, "area"], frame.loc[::7, "note"], frame.loc[1, "note"] = None, None, "Ｎo 退款"
    frame.to_csv("houses.csv", index=False)
    small = "--model=table", "--epochs=3", "--components=2", "--beta=0.1", "--hidden=4"
    assert "logarithm" in cli("train", "--data=houses.csv", "--target=price", *small, "--out=run")
    cli("export", "run", "--out=houses.onnx", "--num-samples=2", "--level=0.8")

    (code,) = re.findall(
        r"```py\n(.*?)```", (ROOT / "docs/guides/saving.md").read_text(), re.DOTALL
    )
    rows = frame[:12].astype(object).where(frame.notna(), None).to_dict("records")
    code = f"import sys\nsys.modules.update(bayesnn=None)\n{code}"
    code += f"print(json.dumps({{k: v.tolist() for k, v in predict({rows}).items()}}))"
    code += "\nassert 'torch' not in sys.modules"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert not output.returncode, output.stderr
    actual = json.loads(output.stdout.splitlines()[-1])

    run = bnn.open_run("run")
    assert run.schema.features[-1].name == "note"
    inputs = run.schema.encode(frame[:12])
    torch.manual_seed(0)  # The same draws.
    prediction = run.predict(inputs, num_samples=len(run.predictor.members))
    expected = dict(zip(("lower", "upper"), prediction.interval(0.8), strict=True))
    expected |= {name: values.double() for name, values in prediction.summary().items()}
    assert_close(
        {k: torch.tensor(v).double() for k, v in actual.items()}, expected, rtol=1e-3, atol=0
    )


def test_an_ensemble_of_images_keeps_its_temperature(cli):
    small = "--epochs=1", "--model=mlp", "--hidden=4", "--members=2", "--calibrate"
    cli("train", "--data=mnist-sample", "--method=ensemble", *small, "--out=run")
    bnn.export_onnx("run", "model.onnx")
    images = torch.rand(3, 1, 28, 28)
    assert_close(
        served("model.onnx", inputs=images)["probs"], bnn.open_run("run").predict(images).probs
    )
    notes = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(notes["bayesnn"])["classes"] == list("0123456789")


def test_mistakes_are_named_and_nothing_is_lost(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    model, x = mlp(4, 3), torch.randn(2, 4)
    (tmp_path / "mine.onnx").write_text("mine")
    faults = {
        "never replaced": (model, "mine.onnx", x),
        "needs an example": (model, "new.onnx"),
        "cannot export": (model + nn.Sequential(Branching()), "new.onnx", x),
    }
    for message, arguments in faults.items():
        with pytest.raises(bnn.InputError, match=message):
            bnn.export_onnx(*arguments, num_samples=1)
    with pytest.raises(bnn.InputError, match="lower num_samples"):
        bnn.export_onnx(mlp(100, 100), "new.onnx", torch.ones(1, 100), num_samples=10**6)
    assert [path.name for path in tmp_path.glob("*onnx*")] == ["mine.onnx"]


class Sized(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.dense, self.function = bnn.BayesianLinear(4, 1, init_std=0.5), function

    def forward(self, x):
        return self.function(self.dense(x))


def test_a_model_that_squeezes_its_output_serves_one_row():
    predictor = bnn.Predictor(
        Sized(lambda h: h.squeeze()), bnn.GaussianLikelihood(1), num_samples=2
    )
    x = torch.randn(3, 4)
    bnn.export_onnx(predictor, "model.onnx", x)
    assert_close(served("model.onnx", inputs=x[:1])["mean"], predictor(x).mean[:1])


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h if h.shape[0] < 100 else 2 * h,
        lambda h: h if h.shape[0] > 1 else 2 * h,
        lambda h: torch.cat([part.tanh() for part in h.split(64)]),
    ],
)
def test_a_model_that_treats_batch_sizes_differently_is_refused(function, tmp_path):
    likelihood, x = bnn.GaussianLikelihood(1), torch.randn(3, 4)
    with pytest.raises(bnn.InputError, match="batch size"):
        bnn.export_onnx(Sized(function), "model.onnx", x, likelihood, num_samples=2)
    assert not list(tmp_path.glob("*onnx*"))


def test_large_weights_stay_in_the_one_file(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    (folder := tmp_path / "out").mkdir()
    x = torch.randn(4, 64)
    bnn.export_onnx(bnn.BayesianLinear(64, 8), folder / "model.onnx", x, num_samples=2)
    assert [path.name for path in folder.iterdir()] == ["model.onnx"]
    assert served((folder / "model.onnx").read_bytes(), inputs=x)["probs"].shape == (4, 8)
