# Teach a small network what a large one sees in your own images.
base: parts/continuing
method: {name: distil, teacher: facebook/dinov2-small, relation_weight: 4, dense_weight: 0.5}
views:
  both:
    size: 112
    area: [0.5, 1.0]
    jitter: {p: 0.5, saturation: 0.2, hue: 0.02}
