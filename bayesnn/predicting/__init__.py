"""From a model's draws to a prediction: `predict`, `Predictor` and calibration."""
