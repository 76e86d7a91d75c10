# `bayesnn certify` with a prior learnt on 70% of the data. The bound uses the other 30% alone.
data: mnist
channels: [16, 32, 48]
kernel_sizes: [5, 3, 3]
pool_sizes: [2, 1, 2]
hidden: [128]
prior_fraction: 0.7
prior_std: 0.005
prior_epochs: 16
prior_lr: 4e-3
augment: 1.0
epochs: 1
lr: 1e-4
num_passes: 4
# The bound allows for every prior that was tried in choosing these settings.
num_priors: 10
