base: parts/byol-views
method: {name: dino, export_teacher: true}
optimiser: {name: adamw, lr: 0.0005, weight_decay: 0.04, final_weight_decay: 0.4, warmup_epochs: 10, clip_each_norm: 3.0}
