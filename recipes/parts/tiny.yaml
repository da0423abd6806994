# 32 px and the small net: minutes on two cores.
base: parts/cifar-data
backbone: small
batch_size: 256
views:
  both:
    size: 32
    count: 2
    area: [0.3, 1.0]
    jitter: {p: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1}
    grey: 0.1
optimiser: {name: adamw, lr: 0.008, scaling: sqrt, weight_decay: 0.25, warmup_epochs: 0.5}
