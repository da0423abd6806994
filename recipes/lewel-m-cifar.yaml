base: parts/moco-cifar
method: {name: lewel_m, temperature: 0.2, momentum: 0.99, queue: 4096}
