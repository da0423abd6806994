# For short sentences and a pretrained encoder. The paper trains from scratch on long passages, with stronger edits.
base: parts/text
method: {name: clear}
views: {substitute: 0.1, delete_spans: 2, masked: 0.15}
optimiser: {lr: 5.0e-5, second_momentum: 0.98, epsilon: 1.0e-6, weight_decay: 0.01, warmup_share: 0.05}
