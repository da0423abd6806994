views:
  first:
    size: 224
    jitter: &jitter {p: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
    grey: 0.2
    blur: {p: 1.0}
  second:
    size: 224
    jitter: *jitter
    grey: 0.2
    blur: {p: 0.1}
    solarise: 0.2
