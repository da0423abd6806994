base: [parts/imagenet, parts/moco-v1-views]
epochs: 400
method: {name: sela}
views:
  both: {count: 1, area: [0.08, 1.0]}
optimiser: {name: sgd, lr: 0.08, weight_decay: 1.0e-5, decay_vectors: true, schedule: steps, milestones: [0.375, 0.75, 0.875]}
