base: parts/shifted-cifar
method: {name: rotation}
views.both.kornia.RandomCrop.padding_mode: constant
optimiser:
  {name: sgd, nesterov: true, lr: 0.2, weight_decay: 5.0e-4, decay_vectors: true, schedule: steps, milestones: [0.3, 0.6, 0.8], drop: 0.2}
