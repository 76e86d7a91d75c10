from bayesnn.sampling.one_draw import OneDrawPerStep
from bayesnn.sampling.one_draw import _fresh_holds as holds_for_pass  # noqa: F401


class StaticNoise(OneDrawPerStep):
    def __init__(self) -> None:
        self._static_noise = {}

    holds = OneDrawPerStep._static_holds
