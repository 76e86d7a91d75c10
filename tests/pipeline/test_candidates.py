import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayesnn.data.tables.dataset import Table
from bayesnn.data.tables.splits import split_table
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import with_data_defaults
from bayesnn.pipeline.fitting import fit_model

SMALL = {"data": "frame", "epochs": 30, "lr": 0.05, "progress": False, "device": "cpu"}


@pytest.mark.parametrize("betas", [[0.1, 1e4], [1e4, 0.1]])
def test_the_candidate_that_predicts_the_validation_rows_best_is_kept(betas):
    """Under the larger beta, the weights stay at the prior and the model learns nothing."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=200)
    frame = pd.DataFrame({"x": x, "y": 1000 + 10 * x + generator.normal(size=200)})
    config = RunConfig.parse(SMALL | {"beta_grid": betas, "noise": "constant", "val_fraction": 0.2})
    splits = split_table("frame", Table.of(frame[["x"]], frame[["y"]], "point", config))
    fitted = fit_model(with_data_defaults(config, splits), splits)
    assert fitted.info.beta == 0.1
    prediction = fitted.predict(fitted.schema.encode(frame[["x"]]))
    nll = -stats.norm.logpdf(frame.y, prediction.mean[:, 0], prediction.std[:, 0]).mean()
    assert nll < stats.norm(scale=frame.y.std()).entropy() - 1
