base: [parts/cifar, parts/byol-views]
views:
  first: {size: 32, blur: {p: 0}}
  second: {size: 32, blur: {p: 0}}
