"""What a `Predictor` learns from data beside its weights, as entries of its state dict.

These parts stay on the CPU and keep their types when it is moved or cast, so they are no buffers.
"""

from typing import Any

import torch
from torch import Tensor

from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.known_groups import KnownGroups
from bayesnn.predicting.targets import TargetTransform

_PARTS = "calibration", "target", "known_groups", "conformal"
# The settings that were chosen with the weights, or with the novelty score's buffers.
_SCALE, _WIDENS, _BY_MOMENTS = "variance_scale", "widens", "novelty_by_moments"


def saved_parts(predictor: Any, prefix: str) -> dict[str, Tensor]:
    values, tensors = {}, {}
    if predictor.method == "moments" or predictor.variance_scale != 1:
        values[_SCALE] = predictor.variance_scale
    if predictor.novelty is not None:
        values |= {_WIDENS: predictor.widens, _BY_MOMENTS: predictor.novelty_method == "moments"}
    for name in _PARTS:
        values |= {f"{name}.{key}": v for key, v in _state_of(getattr(predictor, name)).items()}
    for name, value in values.items():
        dtype = None if isinstance(value, Tensor | bool) else torch.float64
        tensors[prefix + name] = torch.as_tensor(value, dtype=dtype, device="cpu")
    return tensors


def load_parts(predictor: Any, state_dict: dict[str, Any], prefix: str) -> list[str]:
    """Take the parts out of `state_dict`, and return the names of any that it lacks."""
    missing = []
    predictor.variance_scale = float(state_dict.pop(prefix + _SCALE, predictor.variance_scale))
    predictor.widens = bool(state_dict.pop(prefix + _WIDENS, predictor.widens))
    if (by_moments := state_dict.pop(prefix + _BY_MOMENTS, None)) is not None:
        predictor.novelty_method = "moments" if by_moments else "draws"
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
