base: moco-v2-tiny
method: {hidden_layer: false}
