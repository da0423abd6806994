base: [parts/cifar, parts/moco-v1-views]
batch_size: 128
epochs: 400
method: {name: sela, clusters: 128, sharpness: 10, relabellings: 400, spacing: 1}
views:
  both: {size: 32, count: 1, grey_first: false}
optimiser: {name: sgd, lr: 0.06, weight_decay: 5.0e-4, decay_vectors: true, schedule: steps, milestones: [0.6, 0.8]}
