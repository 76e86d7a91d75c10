from bayesnn.likelihoods.checks import check_scoring, targets_checked_by_caller

__all__ = ["check_scoring", "watch_of"]


class watch_of:  # noqa: N801
    def __init__(self, likelihood):
        self.trusting_devices = lambda: targets_checked_by_caller(likelihood)
