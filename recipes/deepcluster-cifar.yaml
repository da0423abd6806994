base: [parts/cifar, parts/deepcluster]
method: {name: deepcluster, clusters: 100, components: 128}
views:
  both: {size: 32, area: [0.2, 1.0]}
