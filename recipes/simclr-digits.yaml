# The demo. Digits must not be mirrored, and have no colour to jitter.
base: simclr-tiny
epochs: 64
method: {temperature: 0.3}
views:
  both:
    area: [0.5, 1.0]
    flip: 0
    jitter: {p: 0}
    kornia:
      RandomAffine: {degrees: 15, shear: 15, scale: [0.7, 1.0], p: 0.8}
