import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.data.datasets import split_frame
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import defaults_for, resolve
from bayesnn.pipeline.fitting import fit_run
from bayesnn.pipeline.methods import METHODS
from bayesnn.pipeline.spec import RunSpec
from bayesnn.predicting.calibration import Calibration

SMALL = {"model": "mlp", "epochs": 30, "lr": 0.05, "members": 2, "progress": False, "device": "cpu"}


def table():
    x = np.random.default_rng(0).normal(size=200)
    return pd.DataFrame({"x": x.round(3), "y": (100 + 10 * x).round(3)})


def fitted_to(frame, **values):
    config = RunConfig.parse(SMALL | {"data": "frame"} | values)
    splits = split_frame(frame[["x"]], frame[["y"]], config)
    return fit_run(RunSpec.of(config.settled(defaults_for(config, splits), {})), splits)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_fits_in_memory(method):
    fitted = fitted_to(table(), method=method)
    prediction = fitted.predict(fitted.schema.encode(pd.DataFrame({"x": [-1.0, 1.0]})))
    assert prediction.mean.flatten().tolist() == pytest.approx([90, 110], abs=2)
    assert (prediction.means.var(0, correction=0) > 0).all() == (method != "plain")
    assert list(Path().iterdir()) == []


def test_a_run_holds_what_is_fitted_in_memory(cli):
    table().to_csv("t.csv", index=False)
    values = SMALL | {"data": "t.csv", "target": "y", "epochs": 3}
    Path("c.yaml").write_text(str(values))
    cli("train", "--config=c.yaml", "--out=run")
    fitted, run = fit_run(*resolve(RunConfig.parse(values))), bnn.open_run("run")
    assert_close(run.model.state_dict(), fitted.model.state_dict(), rtol=0, atol=0)
    assert (run.info.beta, run.predictor.calibration.noise_scale) == (
        fitted.info.beta,
        fitted.predictor.calibration.noise_scale,
    )
    saved = torch.tensor(pd.read_csv("run/history.csv").elbo)
    assert saved.tolist() == pytest.approx([record["elbo"] for record in fitted.history])


@pytest.mark.parametrize("betas", [[0.1, 1e4], [1e4, 0.1]])
def test_the_candidate_that_predicts_the_validation_rows_best_is_kept(betas):
    """Under the larger beta, the weights stay at the prior and the model learns nothing."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=200)
    frame = pd.DataFrame({"x": x, "y": 1000 + 10 * x + generator.normal(size=200)})
    fitted = fitted_to(frame, beta_grid=betas, noise="constant", val_fraction=0.2)
    assert fitted.info.beta == 0.1
    prediction = fitted.predict(fitted.schema.encode(frame[["x"]]))
    nll = -stats.norm.logpdf(frame.y, prediction.mean[:, 0], prediction.std[:, 0]).mean()
    assert nll < stats.norm(scale=frame.y.std()).entropy() - 1


@pytest.mark.parametrize("hidden", [[4], [600, 600]])
def test_what_a_mixtures_components_share_does_not_depend_on_their_size(hidden):
    options = {"components": 2, "epochs": 1, "beta": 1, "noise": "constant", "lr": 1e-3}
    first, second = fitted_to(table(), hidden=hidden, **options).predictor.members
    assert first.likelihood is second.likelihood


def test_repeating_a_default_changes_nothing_and_the_spec_is_frozen():
    table().to_csv("t.csv", index=False)
    values = {"data": "t.csv", "target": "y"}
    spec, _ = resolve(RunConfig.parse(values))
    for key, value in spec.config.model_dump(exclude={"beta"}).items():
        repeated, _ = resolve(RunConfig.parse(values | {key: value}))
        assert repeated.config.model_dump() == spec.config.model_dump(), key
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.method.beta = 2
    with pytest.raises(ValueError, match="frozen"):
        spec.config.beta = 2


def test_one_row_that_a_draw_happens_to_hit_does_not_remove_the_noise():
    means = torch.linspace(-1, 1, 5).double().view(5, 1, 1)
    prediction = bnn.RegressionPrediction(means, torch.full_like(means, 0.1))
    (scale,) = Calibration.fit_noise(prediction, torch.zeros(1, 1)).noise_scale
    assert scale == pytest.approx(1 / 30, rel=0.01)
