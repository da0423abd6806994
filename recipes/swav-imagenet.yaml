# The authors' recipe for a batch of 256. The square-root rule takes its rate to 2.4 at 4096, where they use
# 4.8 after a warm-up, and no queue: swav-imagenet-4096 has that.
base: parts/swav-imagenet
method: {name: swav, queue: 3840}
optimiser: {scaling: sqrt}
