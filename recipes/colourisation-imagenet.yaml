base: parts/imagenet
front: lightness
batch_size: 40
steps: 500000
method: {name: colourisation}
views:
  both: {size: 176, area: [0.35, 0.35], aspect: [1.0, 1.0]}  # 176 px of a 4:3 picture that is 256 px high
optimiser:
  {name: adamw, lr: 7.6e-5, scaling: sqrt, second_momentum: 0.99, weight_decay: 0.001, schedule: steps, milestones: [0.45, 0.9]}
