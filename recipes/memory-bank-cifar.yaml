base: [parts/cifar, parts/moco-v1-views, parts/moco-v1-optimiser]
batch_size: 128
epochs: 200
method: {name: memory_bank, temperature: 0.1, negatives: null}
views:
  both: {size: 32, count: 1, flip: 0, grey_first: false}
optimiser: {lr: 0.06, weight_decay: 5.0e-4}
