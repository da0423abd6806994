base: parts/swav-cifar
method: {name: deepcluster_v2}
optimiser: {warmup_epochs: 11}
