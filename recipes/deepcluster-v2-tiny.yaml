base: parts/tiny
epochs: 9
method: {name: deepcluster_v2, clusters: 100, hidden: 256, width: 64}
