"""SimCLR with Lightning and lightly's loss, on every GPU: python lightning_lightly.py DATA [EPOCHS]"""

import sys

import pytorch_lightning as pl
import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from torchvision.models import resnet18

from viewmill import api


class SimCLR(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = resnet18()
        self.backbone.fc = torch.nn.Identity()
        self.head = SimCLRProjectionHead(512, 512, 128)
        self.criterion = NTXentLoss(temperature=0.2, gather_distributed=True)

    def training_step(self, batch: api.ImageBatch, batch_index: int) -> torch.Tensor:
        first, second = (self.head(self.backbone(view)) for view in batch.views)
        loss = self.criterion(first, second)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 10
    loader = api.Loader(sys.argv[1], recipe="simclr-cifar", batch_size=32)
    pl.Trainer(max_epochs=epochs).fit(SimCLR(), loader)
