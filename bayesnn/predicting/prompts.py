from bayesnn.predicting.batches import aligned_after_prompt

__all__ = ["aligned_after_prompt"]
