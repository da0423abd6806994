base: parts/tiny-one-view
epochs: 7
method: {name: inpainting, mask: random, bottleneck: 128, hidden: 32, stages: 2}
views:
  both: {area: [0.7, 1.0], jitter: {p: 0}, grey: 0}
optimiser: {lr: 0.001, weight_decay: 0.5}
