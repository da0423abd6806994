base: parts/tiny
epochs: 11
method: {name: byol, momentum: 0.9, hidden: 512, width: 128}
