base: [parts/cifar, parts/cifar-views]
batch_size: 512
zero_init_residual: true
method: {name: simclr, temperature: 0.5, add_directions: true}
optimiser: {name: lars, lars: simclr, lr: 1.0, weight_decay: 1.0e-4, warmup_epochs: 10}
