# `bayesnn certify` with a prior that saw no data, on fixed features of handwriting.
data: mnist
backbone: wavelets
epochs: 20
sharpness: 2
batch_size: 500
num_passes: 20
# The bound allows for every design of the features that docs/guides/certificates.md lists.
num_priors: 100000000
