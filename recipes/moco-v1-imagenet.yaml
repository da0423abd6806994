base: [parts/imagenet, parts/moco-v1-views, parts/moco-v1-optimiser]
method: {name: moco, temperature: 0.07, hidden_layer: false}
