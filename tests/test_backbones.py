"""Each family's features beside its own library's, tokens that are kept or masked, and `backbone_options`."""

import copy
from functools import cache

import families
import pytest
import torch
from families import SIZE, TIMM, TRANSFORMERS
from torch import nn
from torch.testing import assert_close

from support import ROOT, finish, launch
from viewmill import api
from viewmill.models.encoders.images import IMAGENET, ImageEncoder, load_image_encoder

IMAGES = torch.randn(3, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
TIMM_VITS = ["vit", "vit-no-class-token", "vit-registers", "deit-distilled", "clip", "siglip", "eva02"]
TRANSFORMERS_VITS = ["vit", "deit", "vit_mae", "vit_msn", "ijepa", "clip", "siglip"]
TRANSFORMERS_VITS += ["dinov2", "dinov2_with_registers", "dinov3_vit"]
VITS = [("timm", name) for name in TIMM_VITS] + [("transformers", kind) for kind in TRANSFORMERS_VITS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(library, name):
        """The library's own model, and its folder."""
        pytest.importorskip(library)
        folder = tmp_path_factory.mktemp(name)
        return getattr(families, f"save_{library}")(name, folder), folder

    return save


def tokens_of(feature_map):
    return feature_map.flatten(2).transpose(1, 2)


def check_features(folder, pooled, tokens, tmp_path):
    """Every way to the features gives these, at each call, and again from the saved weights."""
    encoder = load_image_encoder(folder)
    backbone = encoder.backbone.eval()
    features = backbone.features(IMAGES)
    assert_close(features.pooled, pooled)
    assert_close(features.tokens, tokens)
    assert_close(backbone(IMAGES), pooled)
    last = backbone(IMAGES, spatial=True)
    assert_close(tokens_of(last), tokens)
    assert features.grid == last.shape[2:] and backbone.width == pooled.shape[1]
    assert torch.equal(backbone(IMAGES), backbone(IMAGES))
    encoder.save(tmp_path / "own.safetensors")
    assert_close(api.load_backbone(tmp_path / "own.safetensors")(IMAGES), pooled)
    rows, columns = backbone.maps(torch.zeros(1, 3, 67, 131))[-1].shape[2:]
    assert features.grid[0] <= rows < columns


@pytest.mark.parametrize("name", TIMM)
def test_timm_families_give_timms_features(saved, name, tmp_path):
    model, folder = saved("timm", name)
    pooled = model.forward_head(model.forward_features(IMAGES), pre_logits=True)
    last = model.forward_intermediates(IMAGES, norm=True, intermediates_only=True)[-1]
    check_features(folder, pooled, tokens_of(last), tmp_path)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_transformers_families_give_their_own_features(saved, kind, tmp_path):
    model, folder = saved("transformers", kind)
    arguments = {}
    if kind == "vit_mae":
        model.config.mask_ratio = 0.0
        arguments["noise"] = torch.arange(16).expand(3, -1)
    output = model(IMAGES, **arguments)
    states = output.last_hidden_state
    tokens = tokens_of(states) if states.ndim == 4 else states[:, -16:]
    if kind in ("vit", "deit", "vit_mae", "vit_msn"):  # as their classifiers do
        pooled = states[:, 0]
    elif kind in ("ijepa", "segformer", "pvt_v2"):
        pooled = tokens.mean(1)
    else:
        pooled = output.pooler_output.flatten(1)
    check_features(folder, pooled, tokens, tmp_path)


def test_another_family_is_refused_by_name(tmp_path):
    pytest.importorskip("transformers")
    families.save_transformers("yolos", tmp_path, families.TRANSFORMERS["vit"] | {"image_size": [SIZE, SIZE]})
    with pytest.raises(api.UserError, match="is a yolos model"):
        api.load_backbone(tmp_path)


def spoiled(images, hidden):
    """The images, with noise in the patches of 8 px where `hidden` is true."""
    grid = hidden.view(len(images), 1, images.shape[2] // 8, -1)
    return torch.where(grid.repeat_interleave(8, 2).repeat_interleave(8, 3), torch.randn_like(images), images)


@pytest.mark.parametrize(("library", "name"), VITS)
def test_kept_and_masked_tokens(saved, library, name):
    backbone = copy.deepcopy(api.load_backbone(saved(library, name)[1]))
    torch.manual_seed(0)
    images = torch.randn(3, 3, 24, 40)
    order = torch.rand(3, 15).argsort(1)
    whole = backbone.features(images)
    assert whole.grid == (3, 5)

    # Each token takes its position along, so keeping all of them in another order only reorders them.
    shuffled = backbone.features(images, keep=order)
    assert_close(shuffled.tokens, whole.tokens.take_along_dim(order[..., None], 1), atol=1e-4, rtol=1e-4)
    assert_close(shuffled.pooled, whole.pooled, atol=1e-4, rtol=1e-4)

    keep = order[:, :4]
    hidden = torch.ones(3, 15, dtype=torch.bool).scatter(1, keep, False)
    for edit, count in (({"keep": keep}, 4), ({"mask": hidden}, 15), ({"keep": order[:, :9], "mask": hidden}, 9)):
        edited = backbone.features(images, **edit)
        assert edited.tokens.shape == (3, count, 16) and edited.grid == (3, 5)
        assert_close(backbone.features(spoiled(images, hidden), **edit), edited)
        assert not torch.allclose(backbone.features(spoiled(images, ~hidden), **edit).pooled, edited.pooled)
    assert torch.equal(backbone(images), whole.pooled)

    names = set(backbone.net.state_dict())
    backbone.learn_mask_token()
    masked = backbone.features(images, mask=hidden).tokens
    assert len(masked[0, hidden[0]].unique(dim=0)) == 11  # positions tell the masked tokens apart
    (masked * torch.randn_like(masked)).sum().backward()
    (token,) = [parameter for key, parameter in backbone.named_parameters() if "mask_token" in key]
    assert token.grad.any() and set(backbone.net.state_dict()) == names


def test_edits_equal_the_librarys_own(saved):
    torch.manual_seed(0)
    model, folder = saved("transformers", "dinov2_with_registers")
    mask = torch.rand(3, 16) < 0.5
    expected = model(IMAGES, bool_masked_pos=mask).last_hidden_state[:, -16:]
    assert_close(api.load_backbone(folder).features(IMAGES, mask=mask).tokens, expected)

    model, folder = saved("transformers", "vit_mae")
    model.config.mask_ratio = 0.75
    noise = torch.rand(3, 16)
    expected = model(IMAGES, noise=noise).last_hidden_state[:, 1:]
    assert_close(api.load_backbone(folder).features(IMAGES, keep=noise.argsort(1)[:, :4]).tokens, expected)


def test_a_compiled_backbone_sees_each_calls_edits(saved):
    backbone = api.load_backbone(saved("timm", "vit")[1])
    spatial = torch.compile(backbone, backend="eager", fullgraph=True)(IMAGES, spatial=True)
    assert_close(spatial, backbone(IMAGES, spatial=True))
    compiled = torch.compile(backbone.features, backend="eager", fullgraph=True)
    for edit in ({}, {"mask": torch.rand(3, 16) < 0.5}, {"keep": torch.rand(3, 16).argsort(1)[:, :4]}, {}):
        assert_close(compiled(IMAGES, **edit), backbone.features(IMAGES, **edit))


@pytest.mark.parametrize(
    ("library", "name", "family"), [("timm", "swin", "SwinTransformer"), ("transformers", "beit", "BeitModel")]
)
def test_other_families_refuse_edits_by_name(saved, library, name, family):
    with pytest.raises(api.UserError, match=f"{family} cannot keep or mask"):
        api.load_backbone(saved(library, name)[1]).features(IMAGES, keep=torch.zeros(3, 1, dtype=torch.long))


def test_unused_parameters_are_found(saved):
    def found(network):
        return ImageEncoder.untrained(network, IMAGENET).check_sizes([SIZE]).backbone.has_unused_parameters

    spare = nn.Conv2d(3, 4, 1)
    assert not found(spare) and not found("small")
    spare.never_used = nn.Linear(1, 1)
    assert found(spare)
    assert load_image_encoder(saved("transformers", "convnext")[1]).check_sizes([SIZE]).backbone.has_unused_parameters
    assert not load_image_encoder(saved("transformers", "dinov2")[1]).check_sizes([SIZE]).backbone.has_unused_parameters


def test_options_reach_the_library_and_stay_with_the_weights(saved, tmp_path):
    def reloaded(encoder, name):
        encoder.save(tmp_path / f"{name}.safetensors")
        return api.load_backbone(tmp_path / f"{name}.safetensors").net

    resnet = ImageEncoder.untrained("resnet18", IMAGENET, {"zero_init_residual": True})
    assert not resnet.backbone.net.layer1[0].bn2.weight.any()
    vit = ImageEncoder.untrained("test_vit", IMAGENET, {"drop_path_rate": 0.25, "depth": 2})
    assert reloaded(vit, "vit").blocks[1].drop_path1.drop_prob == 0.25
    changed = load_image_encoder(tmp_path / "vit.safetensors", options={"drop_path_rate": 0.5})
    assert changed.backbone.net.blocks[1].drop_path1.drop_prob == 0.5
    public = load_image_encoder(saved("timm", "vit")[1], options={"drop_path_rate": 0.125})
    assert reloaded(public, "timm").blocks[1].drop_path1.drop_prob == 0.125
    public = load_image_encoder(saved("transformers", "dinov2")[1], options={"drop_path_rate": 0.125})
    assert reloaded(public, "transformers").config.drop_path_rate == 0.125


@pytest.mark.parametrize("options", [{"drop_pth": 0.1}, {"drop_path_rate": "much"}, {"checkpoint_path": "x.pth"}])
def test_a_wrong_option_is_named(saved, options):
    (key,) = options
    for name in ("small", "resnet18", "test_vit"):
        with pytest.raises(api.UserError, match=key):
            ImageEncoder.untrained(name, IMAGENET, options)
    for library in ("timm", "transformers"):
        with pytest.raises(api.UserError, match=key):
            load_image_encoder(saved(library, "swin")[1], options=options)


def test_every_family_trains_on_two_ranks(saved, folder, tmp_path):
    names = [("transformers", kind) for kind in TRANSFORMERS] + [("timm", name) for name in TIMM]
    models = [saved(*name)[1] for name in names]
    finish(launch(ROOT / "tests/families_job.py", folder, tmp_path, saved("timm", "siglip")[1], *models))
    for model in models:
        before, after = (api.load_backbone(each)(IMAGES) for each in (model, tmp_path / model.name))
        assert after.isfinite().all() and not torch.equal(before, after), model.name
