"""Tables whose groups are known."""

import numpy as np


def rows(generator, count, width=6):
    x = generator.normal(size=(count, width))
    return x, x[:, 0] + np.sin(2 * x[:, -1]) + generator.normal(size=count)


class Customers:
    """Each has five traits and an effect of its own. A row adds one input and a little noise."""

    def __init__(self, generator, count):
        self.generator = generator
        self.traits, self.effects = generator.normal(size=(count, 5)), generator.normal(size=count)

    def rows(self, each):
        who = np.repeat(np.arange(len(self.effects)), each)
        amount, noise = self.generator.normal(size=(2, len(who)))
        y = self.traits[who, 0] + amount / 2 + self.effects[who] + 0.3 * noise
        return np.c_[self.traits[who], amount], y, who
