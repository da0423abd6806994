base: parts/byol-cifar-views
zero_init_residual: true
method: {name: byol, momentum: 0.99}
optimiser: {name: lars, lars: clipped, lr: 1.0, weight_decay: 1.0e-5, warmup_epochs: 10}
