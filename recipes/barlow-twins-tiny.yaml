base: parts/tiny
epochs: 7
method: {name: barlow_twins, widths: [512, 256], redundancy_weight: 0.02}
