base: parts/tiny-crops
epochs: 14
method: {name: swav, prototypes: 100, hidden: 256, width: 64, frozen_epochs: 0.5}
