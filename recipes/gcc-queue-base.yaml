# The paper takes 75,000 steps, with a momentum of 0.999.
base: gcc-base
steps: 6000
method: {queue: 16384, momentum: 0.99}
