base: parts/tiny
epochs: 24
method:
  name: dino
  prototypes: 256
  hidden: 512
  width: 128
  norm: true
  momentum: 0.9
  teacher_temperature: [0.07, 0.07]
  prototype_share: 0.02
  export_teacher: true
optimiser: {lr: 0.006}
