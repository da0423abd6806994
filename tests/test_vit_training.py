"""What training does with a vision transformer: packing, skipping, dropping tokens, and layer-wise rates."""

import json
from functools import partial

import pytest
import timm
import torch
from torch.testing import assert_close

from support import QUICK, TINY_VIT, final_state, metrics, narrow_vit, run_command, stepper_and_batch, train
from viewmill import api
from viewmill.engine.training_vit import TokenDropping, TrainingViT
from viewmill.models import packed_vit, vision
from viewmill.models.encoders.images import load_image_encoder
from viewmill.models.tokens import Patching


def vit(**options):
    backbone = vision.build(narrow_vit(**options)).double()
    backbone.width = 16
    backbone.learn_mask_token()
    for parameter in backbone.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return backbone


@pytest.mark.parametrize(("packs", "chunks"), [(True, 1), (False, 1), (True, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.1, "qk_norm": True, "pre_norm": True},
        {"global_pool": "avg", "class_token": False},
        {"global_pool": "map"},
    ],
    ids=str,
)
def test_the_fast_pass_equals_timms(options, packs, chunks):
    plain = vit(**options)
    fast = TrainingViT(plain, chunks, packs_crops=packs)
    stacks = torch.randn(5, 3, 32, 24).double(), torch.randn(7, 3, 13, 13).double()
    mask, keep = torch.rand(5, 12) < 0.4, torch.rand(5, 12).argsort()[:, :5]
    results = []
    for backbone in (plain, fast):
        outputs = (
            backbone(stacks),
            *backbone.multi_crop_features(stacks, mask)[:2],
            *backbone.features(stacks[0], keep)[:2],
        )
        loss = sum(output.sin().sum() for output in outputs)
        results.append((outputs, torch.autograd.grad(loss, list(plain.parameters()))))
    assert_close(*results, atol=1e-5, rtol=1e-5)  # timm resizes its positions in float32


def test_the_fast_pass_compiles_whole(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    plain = vit(drop_path_rate=0.5)
    stacks, mask = (torch.randn(4, 3, 32, 32).double(), torch.randn(8, 3, 16, 16).double()), torch.rand(4, 16) < 0.4
    outputs = []
    for compiled in (False, True):
        torch.manual_seed(0)
        fast = TrainingViT(plain, compiled=compiled, packs_crops=True)
        fast.dropped_share = 0.5
        outputs.append(fast.multi_crop_features(stacks, mask))
    assert_close(*outputs)


def test_the_plain_products_equal_fused_attention_in_bfloat16():
    parts = torch.randn(3, 2, 4, 17, 32)
    fused = torch.nn.functional.scaled_dot_product_attention(*parts)
    assert_close(packed_vit._attend(*parts.bfloat16(), dropout=0.0).float(), fused, atol=0.05, rtol=0.05)


def test_stochastic_depth_skips_samples_and_keeps_the_mean():
    block = vit(drop_path_rate=0.25).net.blocks[-1]
    block.ls1 = torch.nn.Threshold(float("inf"), 0.0)  # leaves the second branch alone
    seen = []
    block.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    tokens = torch.randn(16, 5, 16).double()
    (dropped,) = packed_vit.run_blocks([block], [tokens], [False])
    (whole,) = packed_vit.run_blocks([block.eval()], [tokens], [False])
    ran = (dropped != tokens).flatten(1).any(1)
    assert seen == [12, 16] and ran.sum() == 12
    assert_close((dropped - tokens)[ran], (whole - tokens)[ran] / 0.75)


def test_tokens_are_dropped_on_schedule_and_never_from_scoring():
    dropping = {"drop_tokens.first": 0.75, "drop_tokens.last": 0.25, "drop_tokens.until": 0.9}
    stepper, batch = stepper_and_batch("byol", network=narrow_vit(patch_size=8), **dropping)
    seen = []
    for transformer in (layer for layer in stepper.method.modules() if isinstance(layer, TrainingViT)):
        transformer.net.blocks[0].attn.qkv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    for step, kept in ((0, 4), (31, 8), (89, 12), (91, 16), (0, 4)):
        seen.clear()
        stepper(batch, step)
        assert set(seen) == {1 + kept}
    stepper.method.backbone.eval()(batch.stacks[0])
    assert seen[-1] == 17 and TokenDropping().share(0.1) == 0


@pytest.mark.parametrize(
    ("method", "settings"),
    [("vicreg", {"drop_tokens.first": 0.5}), ("vicreg", {"optimiser.layer_decay": 0.9}), ("mae", {}), ("dinov2", {})],
)
def test_what_needs_a_transformer_says_so_before_it_writes(folder, tmp_path, method, settings):
    with pytest.raises(api.UserError, match=r"`small`.*vision transformer"):
        train(method, folder, tmp_path / "run", backbone="small", steps=1, **settings)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_layer_wise_rates():
    stepper, _ = stepper_and_batch("dinov2", **{"optimiser.layer_decay": 0.5, "optimiser.patch_share": 0.2})
    shares = {each: group["share"] for group in stepper.optimiser.param_groups for each in group["params"]}
    by_name = {name: shares.get(each) for name, each in stepper.method.named_parameters()}
    expected = {
        "backbone.mask_token": 0.125,
        "backbone.net.pos_embed": 0.125,
        "backbone.net.patch_embed.proj.weight": 0.025,
        "backbone.net.blocks.0.attn.qkv.weight": 0.25,
        "backbone.net.blocks.1.norm2.bias": 0.5,
        "backbone.net.norm.weight": 1,
        "head.mlp.0.weight": 1,
    }
    assert {name: by_name[name] for name in expected} == expected


@pytest.mark.parametrize("pads", [False, True])
def test_patches_are_those_that_a_convolution_sees(pads):
    images, patching = torch.randn(2, 3, 14, 23), Patching(4, 5, pads)
    padded = torch.nn.functional.pad(images, (0, 2, 0, 2)) if pads else images
    expected = torch.nn.functional.unfold(padded, (4, 5), stride=(4, 5)).unflatten(1, (3, -1)).permute(0, 3, 2, 1)
    assert torch.equal(patching.cut(images), expected.flatten(2))
    assert torch.equal(patching.join(patching.cut(images), images), images if pads else images[..., :12, :20])


def test_mae_cannot_see_what_it_hides_and_keeps_its_positions():
    stepper, batch = stepper_and_batch("mae", **{"method.standardise": False})
    method = stepper.method
    positions = method.backbone.net.pos_embed.clone()
    stepper(batch, 0)
    whole, visible, filled = method.pictures(batch)
    assert torch.equal(whole, batch.stacks[0])
    assert (visible == 0).float().mean() == pytest.approx(method.config.mask_ratio, abs=0.04)
    assert_close(method.pictures(type(batch)(batch.ids, (visible,)))[2], filled)
    assert torch.equal(positions, method.backbone.net.pos_embed) and positions.abs().max() == 1


def test_an_mae_run_says_that_knn_means_little_and_keeps_what_it_trained(folder, tmp_path, capsys):
    run = train("mae", folder, tmp_path, weights=TINY_VIT, backbone="", steps=3, **{"monitor.evaluations": 1})
    assert "kNN means little for MAE" in capsys.readouterr().err
    assert "eval finetune" in json.loads((run / "run.json").read_text())["verdict"]["summary"]
    assert not (run / "trained.safetensors").exists()


@pytest.mark.parametrize("method", ["dinov2", "mae", "lejepa"])
def test_an_export_loads_in_timm(folder, tmp_path, capsys, method):
    run = train(method, folder, tmp_path / "run", steps=2, **{"ramp.first": 0.5})
    run_command(capsys, "export", run, "--to", "timm", "--out", tmp_path / "export")
    images = torch.randn(2, 3, 32, 32)
    exported = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).eval()
    assert_close(exported(images), api.load_backbone(run)(images))


def test_dinov2_from_transformers_learns_through_adapters_and_goes_back(folder, tmp_path, capsys):
    from transformers import AutoModel, BitImageProcessor, Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=4, num_attention_heads=2, patch_size=14, image_size=56)
    Dinov2Model(config).save_pretrained(tmp_path / "public")
    BitImageProcessor().save_pretrained(tmp_path / "public")
    small = {"views.both.size": 56, "views.local.size": 28, "method.prototypes": 32, "method.hidden": 16}
    run = api.train(
        "dinov2-adapt", folder, tmp_path / "run", weights=str(tmp_path / "public"), steps=6, **QUICK | small
    )
    assert "adapters of rank" in capsys.readouterr().err and metrics(run)[-1]["ibot_loss"] > 0
    assert any(name.endswith(".up") and value.any() for name, value in final_state(run).items())

    run_command(capsys, "export", run, "--to", "transformers", "--out", tmp_path / "export")
    exported, loading = AutoModel.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(loading.values())
    images = torch.randn(2, 3, 56, 56)
    assert_close(exported(images).pooler_output, api.load_backbone(run)(images))
    start = load_image_encoder(tmp_path / "public").backbone
    moved = [not torch.equal(*pair) for pair in zip(start.net.parameters(), exported.parameters(), strict=True)]
    names = [name for (name, _), has_moved in zip(exported.named_parameters(), moved, strict=True) if has_moved]
    assert {name.split(".")[2] for name in names if ".layer." in name} == {"2", "3"}


def test_adapters_wait_for_the_new_heads(folder, tmp_path):
    settings = {"weights": TINY_VIT, "backbone": "", "method.whole_blocks": 0, "continuing.head_steps": 2}
    start = load_image_encoder(TINY_VIT).backbone.net.state_dict()
    moved = []
    for steps in (2, 3):
        state = final_state(train("dinov2", folder, tmp_path / str(steps), steps=steps, **settings))
        moved.append([name for name, value in start.items() if not value.equal(state[f"method/backbone.net.{name}"])])
    assert not moved[0] and any("qkv.weight" in name for name in moved[1])
