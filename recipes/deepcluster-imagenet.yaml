base: [parts/imagenet, parts/deepcluster]
method: {name: deepcluster}
views:
  both: {size: 224}
