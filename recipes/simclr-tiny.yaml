base: parts/tiny
epochs: 24
method: {name: simclr, temperature: 0.15}
