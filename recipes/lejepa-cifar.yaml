base: [parts/cifar, parts/cifar-views]
backbone: vit-tiny-cifar
backbone_options: {drop_path_rate: 0.1}
method: {name: lejepa, sigreg_weight: 0.02, directions: 256, width: 16}
epochs: 800
views:
  both: {count: 4}
optimiser: {name: adamw, lr: 0.002, scaling: sqrt, weight_decay: 0.05, warmup_epochs: 1, final_share: 0.001}
