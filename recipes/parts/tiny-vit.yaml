# 32 px and a ViT of four blocks: minutes on two cores.
base: parts/tiny
backbone: small-vit
batch_size: 128
optimiser: {name: muon, lr: 0.006, weight_decay: 0.1, warmup_epochs: 0, warmup_share: 0.05}
