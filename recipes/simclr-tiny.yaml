base: parts/tiny
epochs: 30
method: {name: simclr, temperature: 0.3}
