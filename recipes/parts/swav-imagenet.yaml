base: parts/imagenet
views:
  global:
    size: 224
    count: 2
    area: [0.14, 1.0]
    jitter: &jitter {p: 0.8, brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2}
    grey: 0.2
    blur: {p: 0.5}
  local:
    size: 96
    count: 6
    area: [0.05, 0.14]
    jitter: *jitter
    grey: 0.2
    blur: {p: 0.5}
optimiser: {name: lars, lars: swav, lr: 0.6, weight_decay: 1.0e-6, decay_vectors: true, final_share: 0.001}
