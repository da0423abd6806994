backbone: distilbert/distilbert-base-uncased
epochs: 1
batch_size: 64
optimiser: {name: adamw, lr: 3.0e-5, scaling: none, schedule: linear, clip_norm: 1.0}
# These rates are meant for pretrained weights, which need no further protection.
continuing: {head_steps: 0, backbone_share: 1.0, clip_norm: null}
best: {score: spearman, every: 125}
monitor: {evaluations: 1}
