# The demo. Digits must not be mirrored, have no colour to jitter, and are still legible at 16 px.
base: simclr-tiny
epochs: 30
ramp: {first: 1}
method: {temperature: 0.1}
views:
  both:
    size: 16
    area: [0.4, 1.0]
    flip: 0
    jitter: {p: 0}
    kornia:
      RandomAffine: {degrees: 15, shear: 15, scale: [0.7, 1.0], p: 0.8}
