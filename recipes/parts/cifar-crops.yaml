views:
  local:
    size: 16
    count: 4
    area: [0.1, 0.3]
    jitter: {p: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
    grey: 0.2
