"""A fixture that runs a test on each path of the kernels."""

import pytest

from bayesnn.kernels import dispatch, native


def use_path(monkeypatch, name):
    """Make CPU tensors take the C kernel's path, torch's own, or the one meant for a device."""
    if name == "kernel" and not native.available:
        pytest.skip("the C kernel is not in use")
    monkeypatch.setattr(native, "available", name == "kernel")
    if name == "device":
        monkeypatch.setattr(dispatch, "has_launch_cost", lambda _: True)


@pytest.fixture(params=["kernel", "torch", "device"])
def each_path(request, monkeypatch):
    use_path(monkeypatch, request.param)
