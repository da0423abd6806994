precision: fp32
epochs: 100
batch_size: 2048
method: {name: sgl}
optimiser: {name: adam, lr: 0.001, scaling: none, schedule: constant}
best: {score: recall, patience: 10}
monitor: {evaluations: 1}
