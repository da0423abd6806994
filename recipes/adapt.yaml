# Continue public weights on your own images.
base: parts/continuing
# A teacher's cached maps cannot follow RandomAffine.
method: {name: adapt, dense_weight: 0}
views:
  both:
    size: 112
    count: 2
    area: [0.5, 1.0]
    flip: 0  # a mirrored letter or part may be another one
    jitter: {p: 0.8, saturation: 0.2, hue: 0.05}
    grey: 0.1
    kornia:
      RandomAffine:
        degrees: 20
        shear: [-20, 20, -15, 15]
        scale: [0.6, 1.1]
        translate: [0.1, 0.1]
        padding_mode: border
        p: 1.0
