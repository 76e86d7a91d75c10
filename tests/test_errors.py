"""An error names what it was given, and never prints a data set."""

import numpy as np
import pytest
import torch

import bayesnn as bnn
from bayesnn.evaluation import abstention_threshold

X, Y = torch.full((50, 5), 7.125), torch.zeros(50).long()
LAYER = bnn.BayesianLinear(5, 2)


@pytest.mark.parametrize("data", [(X, Y), X.numpy(), X.tolist(), {"x": X}, (X[:1], Y[:1])])
@pytest.mark.parametrize(
    "call",
    [
        lambda data: bnn.estimate_evidence(LAYER, data, bnn.CategoricalLikelihood()),
        lambda data: bnn.Trainer(LAYER, data),
        lambda data: bnn.Trainer(LAYER, epochs=data),
        lambda data: bnn.Trainer(LAYER, scheduler_every=data),
        lambda data: bnn.ELBOLoss(LAYER, bnn.CategoricalLikelihood(), data),
        lambda data: bnn.ELBOAdam(LAYER, data),
        lambda data: bnn.predict(LAYER, X, data),
        lambda data: bnn.predict(LAYER, X, batch_size=data),
        lambda data: bnn.predict(LAYER, X, num_samples=data),
        lambda data: bnn.BayesianLinear(4, 2, prior=data),
        lambda data: bnn.bayesianize(torch.nn.Linear(4, 2), include=data),
        lambda data: bnn.prune(LAYER, data),
        lambda data: abstention_threshold(np.ones(50), np.ones(50, bool), data),
    ],
)
def test_data_in_the_wrong_place_is_not_printed(call, data):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
        call(data)
    assert len(str(caught.value)) < 300
    assert "7.125" not in str(caught.value)


def test_integer_inputs_to_a_dense_layer_are_named():
    with pytest.raises(
        bnn.InputError, match=r"the inputs are torch\.int64.*\.to\(torch\.float32\)"
    ):
        bnn.predict(bnn.BayesianLinear(3, 2, bias=False), torch.ones(4, 3, dtype=torch.long))
