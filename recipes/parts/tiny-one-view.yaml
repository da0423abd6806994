# For the methods that see one view, and learn from targets instead of by comparing views.
base: parts/tiny
views:
  both: {count: 1, area: [0.4, 1.0]}
optimiser: {lr: 0.004, weight_decay: 0.05}
