# The small net learns from an ImageNet ResNet-18.
base: parts/tiny-one-view
epochs: 24
method: {name: distil, teacher: timm/resnet18.a1_in1k, teacher_size: 96}
