base: gcc-base
steps: 200
batch_size: 256
method: {queue: 0}
