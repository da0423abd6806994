base: parts/imagenet
backbone: vit_base_patch16_224
method: {name: mae}
batch_size: 4096
epochs: 800
views:
  only: {size: 224, area: [0.2, 1.0]}
optimiser: {name: adamw, lr: 0.00015, second_momentum: 0.95, weight_decay: 0.05, warmup_epochs: 40}
