base: parts/tiny
epochs: 9
method: {name: end_to_end, temperature: 0.15, norm_groups: 4}
