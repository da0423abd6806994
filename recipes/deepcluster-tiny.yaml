base: parts/tiny-one-view
epochs: 12
method: {name: deepcluster, clusters: 100, components: 64, iterations: 10}
