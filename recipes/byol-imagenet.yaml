base: [parts/imagenet, parts/byol-views]
batch_size: 4096
epochs: 100
zero_init_residual: true
method: {name: byol, momentum: 0.99}
optimiser: {name: lars, lars: byol, lr: 0.45, weight_decay: 1.0e-6, warmup_epochs: 10}
