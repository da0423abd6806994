normalise: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
backbone: resnet50
batch_size: 256
epochs: 200
