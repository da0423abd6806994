"""Contrastive learning in a plain PyTorch loop: python plain_pytorch.py DATA [EPOCHS]"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18

from viewmill import api

data = sys.argv[1]
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 10
device = "cuda" if torch.cuda.is_available() else "cpu"

loader = api.Loader(data, recipe="simclr-cifar", batch_size=32, device=device)
model = nn.Sequential(resnet18(num_classes=512), nn.ReLU(), nn.Linear(512, 128)).to(device)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)

for epoch in range(epochs):
    for batch in loader:
        first, second = (F.normalize(model(view)) for view in batch.views)
        similarities = first @ second.T / 0.2
        partners = torch.arange(len(first), device=device)
        loss = F.cross_entropy(similarities, partners) + F.cross_entropy(similarities.T, partners)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "checkpoint.pt")
