base: sgl-base
method: {contrast_weight: 0}
