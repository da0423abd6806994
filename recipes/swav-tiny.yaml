base: parts/tiny-crops
epochs: 10
method: {name: swav, prototypes: 300, hidden: 256, width: 64, frozen_epochs: 0.5}
