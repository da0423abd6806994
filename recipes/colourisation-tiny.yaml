base: parts/tiny-one-view
front: lightness
epochs: 5
method: {name: colourisation, hidden: 64, stages: 1}
views:
  both: {area: [0.7, 1.0], jitter: {p: 0}, grey: 0}
