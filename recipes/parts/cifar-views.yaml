views:
  both:
    size: 32
    count: 2
    jitter: {p: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1}
    grey: 0.2
