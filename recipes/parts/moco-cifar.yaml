base: [parts/cifar, parts/cifar-views]
batch_size: 512
epochs: 200
optimiser: {name: sgd, lr: 0.03, weight_decay: 5.0e-4, decay_vectors: true, per_epoch: true}
