base: [parts/cifar, parts/dino]
method: {prototypes: 4096, norm: true, momentum: 0.99}
views:
  first: {size: 32, area: [0.25, 1.0], blur: {p: 0}}
  second: {size: 32, area: [0.25, 1.0], blur: {p: 0}}
