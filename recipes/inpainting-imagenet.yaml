base: parts/imagenet
batch_size: 64
epochs: 500
method: {name: inpainting, adversarial: 0.001}
views:
  both: {size: 128, area: [0.1, 0.1], aspect: [1.0, 1.0]}  # 128 px of a 4:3 picture that is 350 px high
optimiser: {name: adamw, lr: 0.004, scaling: sqrt, momentum: 0.5, schedule: constant}
