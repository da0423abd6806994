base: [parts/imagenet, parts/moco-v1-views, parts/moco-v1-optimiser]
batch_size: 1024
method: {name: end_to_end}
