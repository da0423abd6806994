base: parts/tiny
epochs: 12
method: {name: moco, temperature: 0.12, momentum: 0.97, queue: 2048, norm_groups: 4}
