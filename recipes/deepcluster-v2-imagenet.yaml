base: parts/swav-imagenet
batch_size: 4096
epochs: 400
method: {name: deepcluster_v2}
optimiser: {lr: 0.3, warmup_epochs: 10, first_share: 0.0625}
