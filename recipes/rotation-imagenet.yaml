base: parts/imagenet
batch_size: 192
epochs: 50
method: {name: rotation}
views:
  both: {size: 224}
optimiser:
  {name: sgd, nesterov: true, lr: 0.013333, weight_decay: 5.0e-4, decay_vectors: true, schedule: steps, milestones: [0.3, 0.6, 0.9]}
