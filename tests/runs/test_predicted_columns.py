import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import bayesnn as bnn


def test_each_regression_column_describes_the_ensembles_mixture(cli):
    generator = np.random.default_rng(0)
    x = generator.normal(size=60)
    table = pd.DataFrame({"x": x, "y": 100 + 10 * x + generator.normal(size=60)}).round(3)
    table.to_csv("t.csv", index=False)
    flags = "--method=ensemble", "--members=3", "--noise=input", "--epochs=2", "--no-progress"
    cli("train", "--data=t.csv", "--target=y", "--out=run", "--no-calibrate", *flags)
    cli("predict", "run", "t.csv", "--out=out.csv", "--level=0.6")

    out, run = pd.read_csv("out.csv"), bnn.open_run("run")
    prediction = run.predict(run.schema.encode(table[["x"]]))
    means, stds = torch.stack(tuple(prediction))[..., 0].numpy()
    assert len(means) == 3
    for actual, expected in (
        (out.prediction, means.mean(0)),
        (out.aleatoric, np.mean(stds**2, 0)),
        (out.epistemic, means.var(0)),
        (out["std"] ** 2, np.mean(means**2 + stds**2, 0) - means.mean(0) ** 2),
        (stats.norm.cdf(out.lower, means, stds).mean(0), 0.2),
        (stats.norm.cdf(out.upper, means, stds).mean(0), 0.8),
    ):
        assert np.asarray(actual) == pytest.approx(expected, rel=1e-4)
