base: parts/moco-cifar
method: {name: end_to_end, temperature: 0.1}
