base: parts/tiny-one-view
epochs: 12
method: {name: sela, clusters: 128, heads: 4, sharpness: 10, relabellings: 10, spacing: 1.5, tolerance: 10}
