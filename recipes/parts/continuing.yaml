# What `adapt` and `distil` share. The whole backbone learns from the first step, and batch norm follows the new images.
backbone: timm/resnet18.a1_in1k
batch_size: 64
epochs: 20
optimiser: {name: adamw, lr: 0.005, scaling: sqrt, weight_decay: 0.05, warmup_share: 0.1}
continuing: {head_steps: 0, backbone_share: 1.0, clip_norm: null, keep_statistics: false}
