method: {name: dinov2}
optimiser:
  lr: 0.001
  scaling: sqrt
  final_share: 0.0005
  layer_decay: 0.9
  patch_share: 0.2
  clip_each_norm: null
  clip_norm: 3.0
