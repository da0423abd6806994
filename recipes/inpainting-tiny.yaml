base: parts/tiny
epochs: 8
method: {name: inpainting, rim: 1, bottleneck: 128, hidden: 32, stages: 2}
views:
  both: {count: 1, area: [0.6, 1.0], grey: 0.3}
