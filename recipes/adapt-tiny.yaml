# For a network that has no public weights, this is close to SimCLR. Give --weights to continue a tiny run.
base: [parts/continuing, parts/tiny]
epochs: 24
method: {name: adapt}
