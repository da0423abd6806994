base: parts/byol-cifar-views
zero_init_residual: true
method: {name: barlow_twins, widths: [2048, 2048, 2048]}
optimiser: {name: adamw, lr: 0.001, scaling: sqrt, weight_decay: 0.05, warmup_epochs: 10}
