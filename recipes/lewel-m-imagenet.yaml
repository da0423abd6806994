base: moco-v2-imagenet
method: {name: lewel_m}
