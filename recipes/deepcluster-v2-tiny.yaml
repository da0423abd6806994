base: parts/tiny
epochs: 14
method: {name: deepcluster_v2, clusters: 1000, heads: 2, iterations: 5, hidden: 256, width: 64}
