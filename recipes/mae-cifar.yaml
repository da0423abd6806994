base: [mae-imagenet, parts/cifar]
backbone: vit-tiny-cifar
method: {decoder_width: 192, decoder_depth: 4}
batch_size: 512
views:
  only: {size: 32, area: [0.5, 1.0]}
