base: parts/tiny
epochs: 4
method: {name: novel_categories, new_classes: 5, rotation_weight: 0}
views:
  both: {area: [0.6, 1.0]}
