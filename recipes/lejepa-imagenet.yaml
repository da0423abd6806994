base: parts/imagenet
backbone: vit_small_patch16_224
backbone_options: {drop_path_rate: 0.1}
method: {name: lejepa}
batch_size: 512
epochs: 100
views:
  global:
    size: 224
    count: 2
    area: [0.3, 1.0]
    jitter: &jitter {p: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
    grey: 0.2
    blur: {p: 0.5}
    solarise: 0.2
  local: {size: 96, count: 6, area: [0.05, 0.3], jitter: *jitter, grey: 0.2, blur: {p: 0.5}, solarise: 0.2}
optimiser: {name: adamw, lr: 0.0005, scaling: none, weight_decay: 0.05, warmup_epochs: 10, final_share: 0.001}
