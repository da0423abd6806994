base: parts/moco-cifar
method: {name: moco, temperature: 0.1, momentum: 0.99, queue: 4096, hidden_layer: false}
