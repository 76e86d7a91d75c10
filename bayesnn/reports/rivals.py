from bayesnn.reports.baselines import best_temperature

__all__ = ["best_temperature"]
