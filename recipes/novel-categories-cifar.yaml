base: parts/shifted-cifar
method: {name: novel_categories, new_classes: 5}
views:
  both: {count: 2}
optimiser: {name: sgd, lr: 0.2, weight_decay: 1.0e-4, decay_vectors: true, schedule: steps, milestones: [0.85]}
