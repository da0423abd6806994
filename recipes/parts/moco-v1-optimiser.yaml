optimiser: {name: sgd, lr: 0.03, weight_decay: 1.0e-4, decay_vectors: true, schedule: steps, milestones: [0.6, 0.8]}
