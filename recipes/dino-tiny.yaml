base: parts/tiny
epochs: 11
method:
  name: dino
  prototypes: 256
  hidden: 256
  width: 64
  norm: true
  momentum: 0.97
  temperature: 0.1
  teacher_temperature: [0.07, 0.07]
  frozen_epochs: 11
optimiser: {lr: 0.004}
