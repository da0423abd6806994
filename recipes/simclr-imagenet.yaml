base: parts/imagenet
batch_size: 4096
epochs: 100
zero_init_residual: true
method: {name: simclr, temperature: 0.1, add_directions: true}
views:
  both:
    size: 224
    count: 2
    jitter: {p: 0.8, brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2}
    grey: 0.2
    blur: {p: 0.5}
# 0.075·√B: the paper's 4.8 at 4096, and its better rule for small batches.
optimiser: {name: lars, lars: simclr, lr: 1.2, scaling: sqrt, weight_decay: 1.0e-6, warmup_epochs: 10}
