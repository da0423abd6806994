base: parts/tiny
epochs: 7
method: {name: lewel_b, momentum: 0.95, hidden: 256, width: 64, groups: 8}
