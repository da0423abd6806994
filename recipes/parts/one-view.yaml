views:
  both: {count: 1}
