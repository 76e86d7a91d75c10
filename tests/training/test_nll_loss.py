import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import blobs, mlp


def test_the_loss_is_the_cross_entropy_and_reports_no_kl():
    model, (x, y) = mlp(4, 3), blobs()
    output = model(x)
    terms = bnn.NLLLoss(model, bnn.CategoricalLikelihood(), 1000, beta=0.3).terms(output, y)
    expected = F.cross_entropy(output, y)
    assert_close(tuple(terms), (expected, expected, torch.tensor(0.0)))
