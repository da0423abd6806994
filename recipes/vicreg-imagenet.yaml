base: [parts/imagenet, parts/byol-views]
batch_size: 2048
epochs: 1000
zero_init_residual: true
method: {name: vicreg}
optimiser: {name: lars, lr: 0.2, weight_decay: 1.0e-6, warmup_epochs: 10, final_share: 0.00125}
