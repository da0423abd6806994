# SimCLR on a small ViT at 32 px. It sees few of its 64 patches until the last steps, which spares it most of the work.
base: parts/tiny-vit
backbone_options: {patch_size: 4}
batch_size: 256
epochs: 4
method: {name: simclr, temperature: 0.15}
drop_tokens: {first: 0.85, last: 0.7, until: 0.97}
