from bayesnn.predicting.width import Spread

__all__ = ["Spread"]
