"""From a backbone's last map back up to pixels."""

import torch.nn.functional as F
from torch import Tensor, nn


class Decoder(nn.Module):
    """Enlarges in `stages` doublings that end at the size asked for, halving the channels at each."""

    def __init__(self, inputs: int, hidden: int, outputs: int, stages: int) -> None:
        super().__init__()
        widths = [max(hidden >> stage, 16) for stage in range(stages + 1)]
        self.reduce = _block(inputs, widths[0], 1)
        self.stages = nn.ModuleList(_block(widths[stage], widths[stage + 1], 3) for stage in range(stages))
        self.output = nn.Conv2d(widths[-1], outputs, 1)

    def forward(self, feature_map: Tensor, size: int) -> Tensor:
        values = self.reduce(feature_map)
        for left, stage in zip(reversed(range(len(self.stages))), self.stages, strict=True):
            values = stage(F.interpolate(values, max(size >> left, 1)))
        return self.output(values)


def _block(inputs: int, outputs: int, side: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)
    )
