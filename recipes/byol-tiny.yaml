base: parts/tiny
epochs: 14
method: {name: byol, momentum: 0.95, hidden: 512, width: 128}
