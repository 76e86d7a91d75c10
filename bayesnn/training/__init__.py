"""Training any model, with checkpoints, on one process or several."""
