# mypy: ignore-errors
import torch

from bayesnn.training.stack import Stack


class Folded(Stack):
    def __init__(self, networks, num_folds):
        super().__init__(networks, shared_prior=True)
        held_out = torch.arange(len(networks)) % num_folds
        self.register_buffer("learners", held_out, persistent=False)

    def forward(self, x, folds=None):
        return super().forward(x, None if folds is None else folds[:, None] != self.learners)

    def arranged(self, inputs, target):
        return super().arranged((inputs[0], inputs[1][:, None] != self.learners), target)

    def count_weights(self, folds):
        super().count_weights(folds[:, None] != self.learners)

    def copy_into(self, networks):
        pass
