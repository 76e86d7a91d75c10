"""The objectives, the evidence, and prediction."""
