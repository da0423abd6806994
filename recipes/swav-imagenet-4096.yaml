base: parts/swav-imagenet
batch_size: 4096
method: {name: swav}
optimiser: {lr: 0.3, warmup_epochs: 10, first_share: 0.0625}
