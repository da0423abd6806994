base: parts/tiny
epochs: 14
method: {name: lewel_b, momentum: 0.9, hidden: 512, width: 128, groups: 8}
