data: data.pack
val: null
out: run
seed: 0
epochs: 12
steps: 3
batch_size: 4
chunks: 1
backbone: Sequential
weights: null
precision: fp32
compile: false
threads: null
method:
  name: moco
  temperature: 0.12
  momentum: 0.97
  queue: 2048
  width: 4
  hidden_layer: true
  symmetric: true
  norm_groups: 1
optimiser:
  name: sgd
  lars: byol
  lr: 2.0
  scaling: sqrt
  momentum: 0.9
  second_momentum: 0.999
  nesterov: false
  weight_decay: 0.25
  final_weight_decay: null
  decay_vectors: false
  vector_share: 1.0
  clip_norm: null
  schedule: cosine
  per_epoch: false
  warmup_epochs: 0.5
  first_share: 0.0
  final_share: 0.0
  milestones: []
  drop: 0.1
continuing:
  head_steps: null
  backbone_share: 0.03
  keep_statistics: true
monitor:
  every: null
  evaluations: 0
  samples: 10000
  probe: true
checkpoint:
  minutes: 10.0
  steps: 2
  keep: 2
views:
  both:
    size: 32
    count: 2
    area:
    - 0.3
    - 1.0
    aspect:
    - 0.75
    - 1.3333333333333333
    flip: 0.5
    jitter:
      p: 0.8
      brightness: 0.4
      contrast: 0.4
      saturation: 0.4
      hue: 0.1
    grey: 0.1
    grey_first: false
    blur:
      p: 0.0
      sigma:
      - 0.1
      - 2.0
    solarise: 0.0
    kornia: {}
normalise:
  mean:
  - 0.4914
  - 0.4822
  - 0.4465
  std:
  - 0.2023
  - 0.1994
  - 0.201
centre_share: 1.0
channels: null
bits: null
front: null
loader: auto
loading:
  threads: null
  prefetch: 2
  resident: null
  decoder: cpu
  full_scale: false
  max_bad_share: 0.05
augment: fused
