"""`api.Augment`, on the user's own tensors."""

import pytest
import torch
import torchvision.transforms.v2.functional as tv
from PIL import Image
from torch.utils.data import DataLoader

from viewmill import api

WHOLE = {"size": (10, 15), "area": (1, 1), "aspect": (1, 1), "flip": 1}


def test_it_makes_the_loaders_views_of_the_same_pictures(folder):
    loader = api.Loader(
        folder, "swav-tiny", batch_size=4, seed=7, device="cpu", normalise={"mean": [0.5] * 3, "std": [0.2] * 3}
    )
    batch = next(iter(loader))
    pictures = [tv.pil_to_tensor(Image.open(folder / loader.names[image])) for image in batch.ids]
    views = api.Augment("swav-tiny", normalise={"mean": [0.5] * 3, "std": [0.2] * 3})(pictures, seed=7)
    torch.testing.assert_close(views, batch.views, atol=0.1, rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32])
@pytest.mark.parametrize("channels", [1, 3, 7])
def test_any_type_and_bands_match_torchvision(device, dtype, channels):
    images = tv.to_dtype(torch.rand(2, channels, 20, 30), dtype, scale=True)
    original = images.clone()
    (view,) = api.Augment(views=WHOLE)(images.to(device))
    expected = tv.resize(tv.to_dtype(images, torch.float32, scale=True), [10, 15]).flip(-1)
    torch.testing.assert_close(view.cpu(), expected, atol=3e-3 if dtype == torch.uint8 else 1e-4, rtol=0)
    assert torch.equal(images, original)


def test_calls_and_workers_draw_their_own_views():
    augment = api.Augment(views={"size": 8, "jitter": {"p": 1}})
    image = torch.rand(3, 20, 20)
    made = [augment([image])[0] for _ in range(2)]
    workers = DataLoader([image] * 4, 1, num_workers=2, collate_fn=augment)
    made += [view for _ in range(2) for (view,) in workers]
    assert len(torch.cat(made).unique(dim=0)) == 10
    assert torch.equal(augment([image], seed=1)[0], augment(image[None], seed=1)[0])


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([], "Give a"),
        (torch.zeros(3, 8, 8), "Give a"),
        (torch.zeros(2, 8, 8, 3), "channels last"),
        ([torch.zeros(3, 8, 8).numpy()], "ndarray"),
        ([torch.zeros(3, 8, 8), torch.zeros(1, 8, 8)], "same channels"),
        (torch.zeros(2, 3, 8, 8, dtype=torch.long), "int64"),
        (torch.full((2, 3, 8, 8), 255.0), "255"),
        (torch.full((2, 3, 8, 8), torch.nan), "nan"),
        (torch.zeros(2, 1, 8, 8), "normalise"),
    ],
)
def test_a_mistake_is_named(images, cause):
    with pytest.raises(api.UserError, match=cause):
        api.Augment("simclr-cifar")(images)
