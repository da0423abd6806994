# Tuned to learn the most in a few minutes. In so short a run, a projection head would keep much of it to itself.
base: parts/tiny
epochs: 7
ramp: {first: 0.5, until: 0.67}
method: {name: simclr, head: false, temperature: 0.04}
optimiser: {name: muon, schedule: linear, warmup_epochs: 0, warmup_share: 0.04}
