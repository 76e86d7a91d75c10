"""What a `Predictor` learns from data beside its weights, as entries of its state dict.

These parts stay on the CPU and keep their types when it is moved or cast, so they are no buffers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.known_groups import KnownGroups
from bayesnn.predicting.targets import TargetTransform

_PARTS = "calibration", "target", "known_groups", "conformal"


def saved_parts(predictor: nn.Module, prefix: str) -> dict[str, Tensor]:
    tensors = {}
    for name in _PARTS:
        for key, value in _state_of(getattr(predictor, name)).items():
            dtype = None if isinstance(value, Tensor | bool) else torch.float64
            tensors[f"{prefix}{name}.{key}"] = torch.as_tensor(value, dtype=dtype, device="cpu")
    return tensors


def load_parts(predictor: nn.Module, state_dict: dict[str, Any], prefix: str) -> list[str]:
    """Take the parts out of `state_dict`, and return the names of any that it lacks."""
    missing = []
    for name in _PARTS:
        start = f"{prefix}{name}."
        keys = [key for key in state_dict if key.startswith(start)]
        if state := {key.removeprefix(start): state_dict.pop(key).cpu() for key in keys}:
            setattr(predictor, name, _from_state(name, state))
        elif _state_of(getattr(predictor, name)):  # It would not suit the new weights.
            missing.append(prefix + name)
    return missing


def _state_of(part: Any) -> dict[str, Any]:
    """A part by field. An uncalibrated predictor stores only its weights and draws."""
    if part is None or (isinstance(part, Calibration) and part == Calibration()):
        return {}
    return part._asdict() if hasattr(part, "_asdict") else part.state()


def _from_state(name: str, state: dict[str, Tensor]) -> object:
    if name == "conformal":
        from bayesnn.evaluation.conformal import Conformal  # It needs NumPy.

        return Conformal.from_state(state)
    if name in ("calibration", "target"):
        values: dict[str, Any] = {key: tensor.tolist() for key, tensor in state.items()}
        return (Calibration if name == "calibration" else TargetTransform)(**values)
    return KnownGroups(**state)
