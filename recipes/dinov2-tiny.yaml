base: parts/tiny-vit
epochs: 4
method:
  name: dinov2
  prototypes: 256
  hidden: 256
  width: 64
  momentum: 0.9
  targets: sinkhorn
  teacher_temperature: [0.05, 0.05]
  frozen_epochs: 0
  export_teacher: true
