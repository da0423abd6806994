# The paper takes 75,000 steps, with a momentum of 0.999, on graphs of millions of nodes.
base: parts/gin
steps: 1000
batch_size: 32
gin: {width: 64, layers: 4}
method: {name: gcc, momentum: 0.99}
optimiser:
  {name: adam, lr: 0.005, scaling: none, weight_decay: 1.0e-5, decay_vectors: true, clip_norm: 1.0, schedule: linear, warmup_share: 0.1}
