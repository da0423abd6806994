base: parts/shifted-cifar
front: lightness
batch_size: 256
method: {name: colourisation, stages: 1}
optimiser: {name: adamw, lr: 0.001, scaling: sqrt}
