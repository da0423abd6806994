precision: fp32
continuing: {head_steps: 0, backbone_share: 0.1, keep_statistics: false}
monitor: {evaluations: 1}
