base: parts/cifar
batch_size: 128
epochs: 200
views:
  both:
    size: 32
    area: [1.0, 1.0]
    aspect: [1.0, 1.0]
    kornia:
      RandomCrop: {size: [32, 32], padding: 4, padding_mode: reflect, cropping_mode: resample, resample: nearest, p: 1.0}
