base: [dino-cifar, parts/dinov2, parts/cifar-crops]
backbone: vit-tiny-cifar
backbone_options: {drop_path_rate: 0.1}
method: {norm: false}
epochs: 400
