base: parts/gin
epochs: 20
batch_size: 128
method: {name: graphcl}
optimiser: {name: adam, lr: 0.01, scaling: none, schedule: constant}
