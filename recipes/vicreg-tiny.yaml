base: parts/tiny
epochs: 7
method: {name: vicreg, widths: [512, 256]}
