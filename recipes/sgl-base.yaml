# Chosen on Last.fm's validation set. The paper has a rate of 0.001, and a contrast weight of 0.1 for Yelp2018.
precision: fp32
epochs: 50
batch_size: 2048
method: {name: sgl, contrast_weight: 0.005}
optimiser: {name: adam, lr: 0.01, scaling: none, schedule: constant}
best: {score: recall, patience: 10, earliest: 0.3}
monitor: {evaluations: 1}
