views:
  both:
    size: 224
    count: 2
    area: [0.2, 1.0]
    jitter: {p: 1.0, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.4}
    grey: 0.2
    grey_first: true
