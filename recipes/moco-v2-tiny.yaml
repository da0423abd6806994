base: parts/tiny
epochs: 20
method: {name: moco, temperature: 0.2, momentum: 0.97, queue: 2048, norm_groups: 4}
