# `bayesnn certify` with a prior that saw no data, on features that no data set.
data: mnist
backbone: wavelets
epochs: 20
batch_size: 500
num_passes: 20
# Pays for every design in the family that docs/certificates.md lists, of which about 25 were tried.
num_priors: 100000000
