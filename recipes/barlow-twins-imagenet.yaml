base: [parts/imagenet, parts/byol-views]
batch_size: 2048
epochs: 1000
zero_init_residual: true
method: {name: barlow_twins}
# The authors' 0.024, over 16: their all-reduce passes back only a GPU's own share of the gradient.
optimiser: {name: lars, lr: 0.2, vector_share: 0.0015, weight_decay: 1.5e-6, warmup_epochs: 10, final_share: 0.001}
