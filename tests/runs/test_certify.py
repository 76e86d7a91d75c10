import json
from pathlib import Path

import numpy as np
import pytest
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.data.idx import read_idx
from bayesnn.pac_bayes import risk_bound
from bayesnn.pipeline.options import DataOptions
from tests.helpers import write_digits, write_idx

SMALL = ("--data-dir=data", "--model=mlp", "--epochs=2", "--num-passes=2", "--no-progress")


def test_the_certificate_can_be_recomputed_and_its_prior_never_sees_its_data(cli):
    raw = write_digits("data", sizes=(1000, 100))
    flags = *SMALL, "--prior-fraction=0.6", "--prior-epochs=5", "--augment=0.5", "--num-priors=3"
    assert "true error is at most" in cli("certify", *flags, "--out=first")
    found = json.loads(Path("first/certificate.json").read_text())
    names = "empirical_risk", "kl", "num_data", "num_draws", "delta", "delta_mc", "num_priors"
    assert found["risk_bound"] == risk_bound(**{name: found[name] for name in names})
    assert (found["num_data"], found["num_draws"], found["num_priors"]) == (400, 800, 3)
    assert found["test_error"] < found["risk_bound"] < 0.9
    assert found["kl"] == pytest.approx(bnn.kl_divergence(bnn.load("first")).item(), abs=0.01)

    path = raw / "train-images-idx3-ubyte.gz"
    images = read_idx(path, 3)
    images[np.random.RandomState(DataOptions().split_seed).permutation(1000)[600:]] //= 2
    write_idx(path, images)
    cli("certify", *flags, "--out=second")
    first, second = (dict(bnn.load(run).named_buffers()) for run in ("first", "second"))
    assert_close(first, second, rtol=0, atol=0)
    cli("train", "--resume", "--out=first", fails_with="bayesnn certify")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--prior=learned", "LearnedPrior"),
        ("--calibrate", "leave out"),
        ("--augment=1", "prior's training only"),
        ("--delta=0.999", "delta + delta_mc"),
    ],
)
def test_an_unsound_recipe_is_refused_before_training(cli, flag, message):
    write_digits("data")
    cli("certify", *SMALL, flag, fails_with=message)
    assert not Path("runs").exists()


BINARISING = """
from torch import nn

class Binarise(nn.Module):
    def forward(self, x):
        return x.flatten(1).round()

def build():
    return nn.Sequential(Binarise(), nn.Linear(64, 2))
"""


@pytest.mark.parametrize("model", ["mlp", "binarising.py:build"])
def test_copies_of_the_priors_rows_are_found_before_training(cli, model):
    Path("binarising.py").write_text(BINARISING)
    random = np.random.default_rng(0)
    x, y = 200 * random.integers(0, 2, (150, 8, 8), dtype=np.uint8), random.integers(0, 2, 150)
    copies = [x + (0 if model == "mlp" else shade) for shade in range(4)]
    np.savez("coins.npz", x=np.concatenate(copies), y=np.tile(y, 4))
    options = f"--model={model}", "--prior-fraction=0.5", "--prior-epochs=30", "--prior-lr=0.03"
    output = cli("certify", "--data=coins.npz", *options, "--num-passes=2", "--out=run")
    assert output.index("are copies of the prior's rows") < output.index("Training the prior")
    assert "counts in num_priors" in output[: output.index("Training the prior")]
    found = json.loads(Path("run/certificate.json").read_text())
    assert found["num_data"] < 30
    assert found["risk_bound"] > 0.5
