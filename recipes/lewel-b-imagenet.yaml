base: [parts/imagenet, parts/byol-views]
batch_size: 1024
method: {name: lewel_b, momentum: 0.98, averaged_norm: true}
views:
  first: {area: [0.2, 1.0]}
  second: {area: [0.2, 1.0]}
optimiser: {name: lars, lars: lewel, lr: 0.9, weight_decay: 1.5e-6, warmup_epochs: 10, per_epoch: true}
