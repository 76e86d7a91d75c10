augment: 0.0
batch_size: 256
beta: 1.0
beta_grid: []
calibrate: true
categorical: []
channels:
- 16
- 32
- 32
check_every: 1
compile: false
components: 2
conv_estimator: weight
data: t.csv
data_dir: null
decimal: auto
device: auto
drop: []
dropout: 0.25
epochs: 2
estimator: local
find_unused_parameters: false
hidden:
- 2
image_size: null
include:
- '*'
init_std: 0.01
kernel_sizes:
- 5
- 3
- 3
kl_warmup: 0.0
lr: 0.02
max_grad_norm: null
members: 5
method: laplace
model: mlp
noise: constant
norm: none
numeric: []
optimizer: adam
overlay: 0.0
patience: null
plain_lr: null
pool_sizes:
- 2
- 1
- 2
precision: fp32
prior: learned
prior_pi: 0.5
prior_std: 0.2
prior_std2: 0.0025
progress: true
schedule: cosine
seed: 0
split_seed: 0
target:
- y
task: auto
test_fraction: 0.15
threads: 1
train_samples: 1
val_fraction: 0.15
val_samples: 4
weight_decay: 0.0
