base: [parts/cifar, parts/byol-views]
method: {name: byol, momentum: 0.99}
views:
  first: {size: 32, blur: {p: 0}}
  second: {size: 32, blur: {p: 0}}
optimiser: {name: lars, lars: clipped, lr: 1.0, weight_decay: 1.0e-5, warmup_epochs: 10}
