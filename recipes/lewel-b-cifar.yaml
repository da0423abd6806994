base: byol-cifar
method: {name: lewel_b}
