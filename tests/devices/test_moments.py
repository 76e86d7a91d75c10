"""Moments on a device are those on the CPU."""

import pytest

from tests.devices.helpers import assert_as_on_cpu
from tests.predicting.moments.networks import EXAMPLES, by_moments, examples


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_samples(name, device):
    def job(place):
        model, x = examples()[name]
        return by_moments(model.to(place), x.to(place))

    assert_as_on_cpu(job, device)
