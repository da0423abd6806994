base: parts/tiny
epochs: 10
method:
  name: novel_categories
  new_classes: 5
  across_views: true
  pair_from: 0.3
  pair_weight: 3.0
  pseudo_weight: 0.4
  consistency_weight: 2.0
  rotation_weight: 0
# The first view says which images are alike, so it is nearly plain.
views:
  both: null
  plain: {size: 32, area: [0.8, 1.0]}
  varied:
    size: 32
    area: [0.5, 1.0]
    jitter: {p: 0.8}
    grey: 0.1
optimiser: {lr: 0.006}
