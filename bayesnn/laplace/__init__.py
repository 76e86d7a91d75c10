"""A posterior after training, from the Gauss–Newton curvature at the trained weights.

`fit` takes the steps in order: `layers` chooses the layers, `linearity` decides whether the model
must be linearised in them, `curvature` sums the Gauss–Newton matrix, and `hyperparameters` chooses
the prior and the likelihood's parameters. The first three observe the model through
`layers.recording`.
"""
