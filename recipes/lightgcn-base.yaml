base: sgl-base
epochs: 100
method: {contrast_weight: 0}
