front: sobel
epochs: 200
optimiser: {name: sgd, lr: 0.05, weight_decay: 1.0e-5, decay_vectors: true, schedule: constant}
