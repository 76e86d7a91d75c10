# mypy: ignore-errors
import torch

from bayesnn.training.stack import Stack


class Folded(Stack):
    def __init__(self, networks, num_folds):
        super().__init__(networks, shared_prior=True)
        held_out = torch.arange(len(networks)) % num_folds
        self.register_buffer("learners", held_out, persistent=False)

    def forward(self, x, folds):
        return super().forward(x, folds[:, None] != self.learners)

    def set_weights(self, folds):
        super().set_weights(None if folds is None else folds[:, None] != self.learners)

    def copy_into(self, networks):
        pass
