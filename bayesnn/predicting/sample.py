"""A random sample of a user's labelled data, which can be read again and again."""

import math
from collections.abc import Iterable, Iterator

from torch import nn

from bayesnn.likelihoods import CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.targets import values_of
from bayesnn.predicting.batches import Batch, Batches, Data, scoring_batches
from bayesnn.sampling.calls import Inputs, device_of, dtype_of, num_bytes

# A batch has at most this many rows, and this many bytes of inputs: 13 photos of 224 × 224.
_BATCH_SIZE, _BATCH_BYTES = 128, 2**23


class Sample:
    """Batches on the model's device, with about `max_rows` rows in all.

    The data may be sorted by class, so tensors and data sets are shuffled. A loader makes its own
    batches, and gives evenly spaced ones.
    """

    def __init__(
        self, model: nn.Module, data: Data, max_rows: int, likelihood: Likelihood | None = None
    ) -> None:
        size, self._max_rows = _BATCH_SIZE, max_rows
        probe = Batches(data, 2, device_of(model), dtype=dtype_of(model), takes_weights=True)
        if probe.loader is None:
            inputs, target = next(iter(probe))
            row_bytes = num_bytes(inputs) / len(values_of(target))
            size = int(min(max(_BATCH_BYTES / max(row_bytes, 1), 2), size))
        likelihood = likelihood or CategoricalLikelihood()
        data = data if probe.tensors is None else probe.tensors
        self._batches = scoring_batches(model, likelihood, data, size, takes_weights=True, reach=0)
        self._batches.shuffle = probe.loader is None

    def __iter__(self) -> Iterator[Batch]:
        batches, rows = self._batches, 0
        share = 1.0 if batches.shuffle else self._max_rows / (batches.num_examples or 1)
        for index, batch in enumerate(batches):
            if math.ceil((index + 1) * min(share, 1)) > math.ceil(index * min(share, 1)):
                yield batch
                rows += len(values_of(batch[1]))
            if rows >= self._max_rows:
                return

    @property
    def inputs(self) -> Iterable[Inputs]:
        """The same batches without their targets."""
        return _Inputs(self)


class _Inputs:
    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Inputs]:
        return (inputs for inputs, _ in self._batches)
