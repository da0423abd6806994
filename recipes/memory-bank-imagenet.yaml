base: [parts/imagenet, parts/moco-v1-views, parts/moco-v1-optimiser]
method: {name: memory_bank}
views:
  both: {count: 1}
