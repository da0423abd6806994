base: parts/tiny-one-view
epochs: 5
method: {name: inpainting, rim: 1, context: 1, bottleneck: 256, hidden: 32, stages: 2}
views:
  both: {area: [0.7, 1.0], jitter: {p: 0}, grey: 0}
