# DINOv2's own objective on your images, from its public weights. New heads learn first, and then adapters.
base: parts/dinov2
backbone: facebook/dinov2-small
batch_size: 64
epochs: 20
method:
  prototypes: 4096
  hidden: 1024
  targets: sinkhorn
  momentum: 0.99
  warmup_epochs: 2
  frozen_epochs: 0
  export_teacher: true
views:
  both:
    size: 112
    count: 2
    area: [0.4, 1.0]
    jitter: &jitter {p: 0.8, saturation: 0.2, hue: 0.05}
    grey: 0.1
  local: {size: 56, count: 2, area: [0.15, 0.4], jitter: *jitter, grey: 0.1}
optimiser: {name: adamw, lr: 0.002, weight_decay: 0.04, warmup_share: 0.1}
continuing: {backbone_share: 0.02}
