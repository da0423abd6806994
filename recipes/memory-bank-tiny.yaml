base: parts/tiny
epochs: 24
method: {name: memory_bank, temperature: 0.15, negatives: 4096}
views:
  both: {count: 1}
