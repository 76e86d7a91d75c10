# One tempered network for Fashion-MNIST, with plain convolutions and Bayesian dense layers. Add
# --components 5 for a mixture, or --method plain, ensemble or laplace. Each setting was chosen by
# validation NLL.
data: fashion-mnist
norm: batch
epochs: 16
check_every: 4
calibrate: true
weight_decay: 0.5

exclude: conv*
beta: 0.2
prior_std: 0.15
lr: 4e-3

# For the methods that train plain networks.
plain_lr: 5e-3
