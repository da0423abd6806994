base: parts/tiny-vit
epochs: 12
batch_size: 256
method: {name: mae, decoder_width: 64, decoder_depth: 1}
views:
  both: {count: 1, area: [0.5, 1.0], jitter: {p: 0}, grey: 0}
