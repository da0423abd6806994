# The authors' recipe for ImageNet-1k, on ViT-S at half their learning rate.
base: [dino-imagenet, parts/dinov2]
backbone_options: {drop_path_rate: 0.3, init_values: 1.0e-5}
method: {momentum: 0.992, small_batch_momentum: null, warmup_epochs: 60, frozen_epochs: 2}
batch_size: 2048
epochs: 200
optimiser: {warmup_epochs: 20}
