"""A timm classifier, on data with train and val or test folders: python supervised_timm.py DATA [EPOCHS]"""

import sys

import timm
import torch
import torch.nn.functional as F

from viewmill import api

data = sys.argv[1]
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 10
device = "cuda" if torch.cuda.is_available() else "cpu"

train = api.Loader(data, views={"size": 64, "area": (0.5, 1.0)}, batch_size=32, device=device)
val = train.validation()
channels = train.preprocessing.format.channels
model = timm.create_model("resnet10t", in_chans=channels, num_classes=len(train.classes)).to(device)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * len(train))

for epoch in range(epochs):
    model.train()
    for batch in train:
        loss = F.cross_entropy(model(batch.views[0]), batch.labels, ignore_index=-1)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()

    model.eval()
    with torch.no_grad():
        hits = torch.cat([model(batch.views[0]).argmax(1) == batch.labels for batch in val])
    print(f"epoch {epoch}: accuracy {hits.float().mean():.3f}")
