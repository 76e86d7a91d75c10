from bayesnn.predicting.batches import keep_values_with_examples, scoring_batches, value_per_example

__all__ = ["keep_values_with_examples", "scoring_batches", "value_per_example"]
