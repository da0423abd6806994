# The authors' CIFAR recipe, with v2's head and temperature.
base: moco-v1-cifar
method: {temperature: 0.2, hidden_layer: true}
