base: [parts/imagenet, parts/dino]
backbone: vit_small_patch16_224
backbone_options: {drop_path_rate: 0.1}
method: {small_batch_momentum: 0.9995}
batch_size: 1024
epochs: 300
views:
  first: {area: [0.32, 1.0]}
  second: {area: [0.32, 1.0]}
  local:
    size: 96
    count: 8
    area: [0.05, 0.32]
    jitter: {p: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
    grey: 0.2
    blur: {p: 0.5}
