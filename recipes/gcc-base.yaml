# End to end, which learns sooner than with a queue. The paper trains for far longer, on graphs of millions of nodes.
base: parts/gin
steps: 2000
batch_size: 32
gin: {width: 64, layers: 4}
method: {name: gcc, queue: 0}
optimiser:
  name: adam
  lr: 0.005
  scaling: none
  schedule: linear
  warmup_share: 0.1
  weight_decay: 1.0e-5
  decay_vectors: true
  clip_norm: 1.0
