base: moco-v2-tiny
epochs: 9
method: {name: lewel_m, width: 64, groups: 16, queue: 1024}
