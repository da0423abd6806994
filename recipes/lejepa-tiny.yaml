base: parts/tiny-vit
epochs: 4
method: {name: lejepa, sigreg_weight: 0.02, directions: 128, hidden: 256, width: 32}
