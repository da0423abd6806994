base: [parts/cifar, parts/cifar-views]
views:
  both:
    jitter: {brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2}
    blur: {p: 0.5}
optimiser: {name: lars, lars: clipped, lr: 0.6, weight_decay: 1.0e-6, warmup_epochs: 10, final_share: 0.001}
