base: [parts/tiny, parts/one-view]
epochs: 6
method: {name: inpainting, rim: 1, bottleneck: 128, hidden: 32, stages: 2}
views:
  both: {area: [0.7, 1.0], jitter: {p: 0}, grey: 0}
