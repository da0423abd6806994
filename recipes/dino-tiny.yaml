base: parts/tiny
epochs: 8
method:
  {name: dino, prototypes: 512, hidden: 256, width: 64, norm: true, momentum: 0.95, teacher_temperature: [0.04, 0.04], frozen_epochs: 0.5}
