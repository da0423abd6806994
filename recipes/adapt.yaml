# Continue public weights on your own images.
base: parts/continuing
method: {name: adapt}
views:
  both:
    size: 112
    count: 2
    area: [0.3, 1.0]
    flip: 0
    jitter: {p: 0.8, saturation: 0.2, hue: 0.05}
    grey: 0.1
