base: parts/tiny
epochs: 30
method: {name: memory_bank, temperature: 0.1, negatives: 1024, momentum: 0.2}
views:
  both: {count: 1}
