base: parts/cifar-data
backbone: resnet18-cifar
batch_size: 256
epochs: 1000
