base: parts/tiny-one-view
batch_size: 128
epochs: 3
method: {name: rotation}
views:
  both: {area: [0.7, 1.0], jitter: {p: 0}, grey: 0}
