base: [parts/imagenet, parts/byol-views]
batch_size: 2048
epochs: 1000
method: {name: barlow_twins}
optimiser: {name: lars, lr: 0.2, vector_share: 0.024, weight_decay: 1.5e-6, warmup_epochs: 10, final_share: 0.001}
