base: parts/text
paired: true
dense: true
epochs: 3
batch_size: 512
method: {name: simcse, head: false}
optimiser: {lr: 5.0e-5}
