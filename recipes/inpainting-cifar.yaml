base: parts/shifted-cifar
batch_size: 256
method: {name: inpainting, rim: 1, bottleneck: 1024, hidden: 256, stages: 2}
optimiser: {name: adamw, lr: 0.001, scaling: sqrt}
