"""Every test in this folder is slow, and runs in a process that has the pretend GPU.

Write it as any other, with the `device` fixture. `pretend.counting()` counts the host's waits.
"""

import pytest
import torch

from bayesnn import devices
from tests.devices import pretend
from tests.devices.worker import FOLDER, Worker

worker = Worker()


@pytest.fixture
def device():
    """As strict as Apple's GPU: no float64, and only the operators that MPS has."""
    return torch.device("mps", 0)


@pytest.fixture(params=["as_mps", "as_cuda"])
def either_gpu(request, device, monkeypatch):
    """`device`, and then the same with nothing lacking, so that precise work stays on it."""
    if request.param == "as_mps":
        yield device
    else:
        monkeypatch.setattr(devices, "_LIMITED", frozenset())
        with pretend.without_mps_limits():
            yield device


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if FOLDER in item.path.parents:
            item.add_marker(pytest.mark.slow)
            if reason := pretend.why_unavailable():
                item.add_marker(pytest.mark.skip(reason))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if FOLDER not in item.path.parents or pretend.is_installed() or pretend.why_unavailable():
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in worker.run(item, nextitem):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_sessionfinish():
    worker.stop()
