base: parts/imagenet
method: {name: moco, temperature: 0.2}
views:
  both:
    size: 224
    count: 2
    area: [0.2, 1.0]
    jitter: {p: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1}
    grey: 0.2
    blur: {p: 0.5}
optimiser: {name: sgd, lr: 0.03, weight_decay: 1.0e-4, decay_vectors: true, per_epoch: true}
