"""Moved."""

from bayesnn.data.inputs import DriftMonitor

Novelty = DriftMonitor
