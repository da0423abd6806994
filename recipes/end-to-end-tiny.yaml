base: parts/tiny
method: {name: end_to_end, temperature: 0.2, norm_groups: 4}
