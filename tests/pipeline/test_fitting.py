from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.data.tables.dataset import Table
from bayesnn.data.tables.splits import split_table
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve, with_data_defaults
from bayesnn.pipeline.fitting import fit_model
from bayesnn.pipeline.methods import METHODS

SMALL = {"model": "mlp", "epochs": 30, "lr": 0.05, "members": 2, "progress": False, "device": "cpu"}


def table():
    x = np.random.default_rng(0).normal(size=200)
    return pd.DataFrame({"x": x.round(3), "y": (100 + 10 * x).round(3)})


@pytest.mark.parametrize("method", METHODS)
def test_each_method_fits_in_memory(method):
    frame, config = table(), RunConfig.parse(SMALL | {"data": "frame", "method": method})
    splits = split_table("frame", Table.of(frame[["x"]], frame[["y"]], "point", config))
    fitted = fit_model(with_data_defaults(config, splits), splits)
    prediction = fitted.predict(fitted.schema.encode(pd.DataFrame({"x": [-1.0, 1.0]})))
    assert prediction.mean.flatten().tolist() == pytest.approx([90, 110], abs=2)
    assert (prediction.epistemic > 0).all() == (method != "plain")
    assert list(Path().iterdir()) == []


def test_a_run_holds_what_is_fitted_in_memory(cli):
    table().to_csv("t.csv", index=False)
    values = SMALL | {"data": "t.csv", "target": "y", "epochs": 3}
    Path("c.yaml").write_text(str(values))
    cli("train", "--config=c.yaml", "--out=run")
    fitted, run = fit_model(*resolve(RunConfig.parse(values))), bnn.open_run("run")
    assert_close(run.model.state_dict(), fitted.model.state_dict(), rtol=0, atol=0)
    assert (run.info.beta, run.info.noise_scale) == (fitted.info.beta, fitted.info.noise_scale)
    saved = torch.tensor(pd.read_csv("run/history.csv").elbo)
    assert saved.tolist() == pytest.approx([record["elbo"] for record in fitted.history])
