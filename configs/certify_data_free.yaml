# `bayesnn certify` with a prior that saw no data: a Gaussian around the random initial weights.
data: mnist
prior_std: 0.05
epochs: 6
num_passes: 2
# The bound allows for every prior that was tried in choosing these settings.
num_priors: 10
