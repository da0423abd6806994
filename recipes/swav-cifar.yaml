base: parts/swav-cifar
method: {name: swav, queue: 3840, queue_from_epoch: 50, frozen_epochs: 2}
