from collections.abc import Sequence

from bayesnn.posteriors import Posterior
from bayesnn.posteriors.slot import KLWatch


class SecondKLWatch(KLWatch):
    def __init__(self, posteriors: Sequence[Posterior]) -> None:
        super().__init__([q.slot for q in posteriors], posteriors[0].mean.device)

    forget = KLWatch.reset
