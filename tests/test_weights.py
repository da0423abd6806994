"""Weights coming in from other libraries, and going out to them."""

import errno
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from support import assert_identical, picture, refusal, run_command, train
from viewmill import api
from viewmill.models.encoders.base import saved_steps
from viewmill.models.encoders.images import IMAGENET, ImageEncoder, load_image_encoder

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
STRANGER = """
import sys, torch, timm, torchvision
from safetensors.torch import load_file, save_file
sys.modules["viewmill"] = None
sys.path.insert(0, "torchvision")
from load import load
plain = torchvision.models.resnet18()
plain.fc = torch.nn.Identity()
plain.load_state_dict(load_file("torchvision/model.safetensors"), strict=True)
models = {"plain": plain, "script": load("torchvision/model.safetensors")}
models["timm"] = timm.create_model("local-dir:timm", pretrained=True)
images = load_file("images.safetensors")["images"]
save_file({name: model.eval()(images).detach() for name, model in models.items()}, "features.safetensors")
"""


@pytest.fixture(scope="module")
def resnet(folder, tmp_path_factory):
    return train("simclr", folder, tmp_path_factory.mktemp("resnet"), steps=2, backbone="resnet18")


def test_a_process_without_viewmill_gets_the_same_features(resnet, tmp_path, capsys):
    for target in ("torchvision", "timm"):
        run_command(capsys, "export", resnet, "--to", target, "--out", tmp_path / target)
    save_file({"images": IMAGES}, tmp_path / "images.safetensors")
    subprocess.run([sys.executable, "-c", STRANGER], cwd=tmp_path, check=True)
    for features in load_file(tmp_path / "features.safetensors").values():
        assert_close(features, api.load_backbone(resnet)(IMAGES), atol=1e-4, rtol=1e-4)
    assert "exists already" in refusal("export", resnet, "--to", "timm", "--out", tmp_path / "timm")


@pytest.mark.parametrize("backbone", ["resnet18", "test_vit", "test_convnext"])
def test_a_timm_export_takes_a_new_head_and_timms_own_transform(tmp_path, capsys, backbone):
    torch.manual_seed(0)
    weights = tmp_path / "own.safetensors"
    ImageEncoder.untrained(backbone, replace(IMAGENET, size=48)).save(weights)
    run_command(capsys, "export", weights, "--to", "timm", "--out", tmp_path / "export")
    name = f"local-dir:{tmp_path / 'export'}"
    model = timm.create_model(name, pretrained=True, num_classes=10).eval()
    grey = timm.create_model(name, pretrained=True, num_classes=10, in_chans=1).eval()
    assert model(IMAGES).shape == (3, 10)

    def features(network, images):
        return network.forward_head(network.forward_features(images), pre_logits=True).detach()

    assert_close(features(grey, IMAGES[:, :1]), features(model, IMAGES[:, :1].repeat(1, 3, 1, 1)), atol=1e-3, rtol=1e-3)

    (tmp_path / "photos").mkdir()
    paths = [tmp_path / f"photos/{number}.jpg" for number in range(4)]
    for path, shape in zip(paths, [(40, 40), (61, 97), (150, 113), (240, 333)], strict=True):
        detail = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
        Image.fromarray(detail).resize(shape).save(path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = features(model, torch.stack([transform(Image.open(path)) for path in paths]))
    embedded = torch.tensor(api.embed(weights, tmp_path / "photos").embeddings)
    # An untrained network's features share a large mean, which would hide a wrong crop.
    assert torch.cosine_similarity(embedded - expected.mean(0), expected - expected.mean(0)).min() > 0.99
    assert torch.cosine_similarity(embedded, expected).min() > 0.999


def test_an_export_can_be_repeated_after_a_full_disk(resnet, tmp_path, capsys, monkeypatch):
    copy = shutil.copyfile

    def copy_until_full(source, place):
        if place.name == "model.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        return copy(source, place)

    command = "export", resnet, "--to", "timm", "--out", tmp_path / "export"
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "copyfile", copy_until_full)
        assert "No space left" in refusal(*command)
    run_command(capsys, *command)
    assert_identical(load_file(tmp_path / "export/model.safetensors"), load_file(resnet / "backbone.safetensors"))


def test_prefixed_keys_and_plain_state_dicts_load(tmp_path):
    model = torchvision.models.resnet18().eval()
    state = model.state_dict()
    model.fc = torch.nn.Identity()

    def under(prefix):
        return {prefix + name: value for name, value in state.items()}

    head = {"projector.0.weight": torch.zeros(2, 2)}
    for content in (state, {"state_dict": under("module.")}, under("_orig_mod.backbone.") | head):
        torch.save(content, tmp_path / "weights.pth")
        assert_close(
            load_image_encoder(tmp_path / "weights.pth", backbone="resnet18").backbone.eval()(IMAGES), model(IMAGES)
        )
    torch.save(under("student.") | under("teacher."), tmp_path / "weights.pth")
    with pytest.raises(api.UserError, match=r"'student\.' and 'teacher\.'"):
        load_image_encoder(tmp_path / "weights.pth", backbone="resnet18")


def test_a_recipes_backbone_options_reach_the_run_and_its_export(folder, tmp_path, capsys):
    run = train("simclr", folder, tmp_path / "run", steps=1, backbone="test_vit", **{"backbone_options.depth": 1})
    run_command(capsys, "export", run, "--to", "timm", "--out", tmp_path / "export")
    assert len(timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).blocks) == 1


def test_onnx_takes_any_batch_and_includes_the_front(folder, tmp_path, capsys):
    runtime = pytest.importorskip("onnxruntime")
    run = train("colourisation", folder, tmp_path / "run", steps=1)
    run_command(capsys, "export", run, "--to", "onnx", "--out", tmp_path / "net.onnx")
    (features,) = runtime.InferenceSession(tmp_path / "net.onnx").run(None, {"images": IMAGES.numpy()})
    np.testing.assert_allclose(features, api.load_backbone(run)(IMAGES).detach(), atol=1e-4)
    assert json.loads((tmp_path / "net.preprocessing.json").read_text())["size"] == 32
    assert "plain ResNet" in refusal("export", run, "--to", "detectron2", "--out", tmp_path / "d2")
    assert "no network like small" in refusal("export", run, "--to", "timm", "--out", tmp_path / "timm")


def test_detectron2_gets_its_names_and_every_setting_that_it_would_get_wrong(resnet, tmp_path, capsys):
    run_command(capsys, "export", resnet, "--to", "detectron2", "--out", tmp_path / "r18.pth")
    model, own = (
        torch.load(tmp_path / "r18.pth", weights_only=True)["model"],
        load_file(resnet / "backbone.safetensors"),
    )
    pairs = {
        "stem.conv1.weight": "conv1.weight",
        "stem.conv1.norm.bias": "bn1.bias",
        "res2.1.conv2.norm.running_var": "layer1.1.bn2.running_var",
    }
    pairs |= {
        "res3.0.shortcut.weight": "layer2.0.downsample.0.weight",
        "res5.0.shortcut.norm.weight": "layer4.0.downsample.1.weight",
    }
    assert len(model) == 100 and all(torch.equal(model[theirs], own[ours]) for theirs, ours in pairs.items())
    config = yaml.safe_load((tmp_path / "r18.yaml").read_text())
    assert config["INPUT"]["FORMAT"] == "RGB" and config["MODEL"]["PIXEL_MEAN"][0] == pytest.approx(255 * 0.4914)
    assert config["MODEL"]["PIXEL_STD"][2] == pytest.approx(255 * 0.2010) and config["MODEL"]["BACKBONE"] == {
        "FREEZE_AT": 0
    }
    assert config["MODEL"]["RESNETS"] == {
        "DEPTH": 18,
        "STRIDE_IN_1X1": False,
        "NORM": "SyncBN",
        "RES2_OUT_CHANNELS": 64,
    }


def test_a_partial_load_is_an_error(folder, tmp_path):
    state = torchvision.models.resnet18().state_dict()
    save_file(state, tmp_path / "whole.safetensors")
    save_file({name: value for name, value in state.items() if "layer4" not in name}, tmp_path / "part.safetensors")
    train("simclr", folder, tmp_path / "a", steps=1, backbone="resnet18", weights=str(tmp_path / "whole.safetensors"))
    with pytest.raises(api.UserError, match="missing, such as layer4"):
        train(
            "simclr", folder, tmp_path / "b", steps=1, backbone="resnet18", weights=str(tmp_path / "part.safetensors")
        )
    with pytest.raises(api.UserError, match="of another shape"):
        train(
            "simclr",
            folder,
            tmp_path / "c",
            steps=1,
            backbone="resnet18-cifar",
            weights=str(tmp_path / "whole.safetensors"),
        )


def test_step_0_scores_as_the_source_and_new_heads_warm_up_first(folder, tmp_path, capsys):
    source = train("simclr", folder, tmp_path / "source", steps=3)
    run = train(
        "byol",
        folder,
        tmp_path / "run",
        steps=10,
        weights=str(source),
        checkpoint={"steps": 1, "keep": 10},
        **{"monitor.evaluations": 1},
    )
    score = run_command(capsys, "eval", "knn", source, "--data", folder, "--json")["top1"]
    assert json.loads((run / "run.json").read_text())["starting_scores"]["knn_top1"] == score
    start, (first, second, third) = api.load_backbone(source).net, saved_steps(run)[:3]
    assert_identical(api.load_backbone(second).net.state_dict(), start.state_dict())
    assert not torch.equal(*(load_file(path)["method/projector.0.weight"] for path in (first, second)))
    assert not torch.equal(api.load_backbone(third).net[0][0].weight, start[0][0].weight)
    assert torch.equal(api.load_backbone(run).net[0][1].running_mean, start[0][1].running_mean)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_model_gives_timms_features_and_trains(folder, tmp_path, capsys, name):
    model = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    picture(0, 200, 200).save(tmp_path / "image.png")
    image = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture(0, 200, 200))[None]
    expected = model.forward_head(model.forward_features(image), pre_logits=True).detach()
    assert (
        torch.cosine_similarity(
            torch.tensor(api.embed(tmp_path / "model", tmp_path / "image.png").embeddings), expected
        )
        > 0.999
    )
    run = train("simclr", folder, tmp_path / "run", steps=2, weights=str(tmp_path / "model"))
    assert yaml.safe_load((run / "config.yaml").read_text())["backbone"] == f"timm:{name}"
    run_command(capsys, "export", run, "--to", "timm", "--out", tmp_path / "export")
    assert_close(
        timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).eval()(IMAGES),
        api.load_backbone(run)(IMAGES),
    )


def test_a_transformers_model_trains_and_goes_back(folder, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    model = transformers.Dinov2Model(
        transformers.Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=8)
    ).eval()
    model.save_pretrained(tmp_path / "model")
    transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32).save_pretrained(tmp_path / "model")
    backbone = api.load_backbone(tmp_path / "model")
    assert_close(backbone(IMAGES), model(IMAGES).pooler_output)
    assert backbone.maps(IMAGES)[-1].shape == (3, 16, 4, 4) and backbone.preprocessing["crop_share"] == 0.8
    run = train("swav", folder, tmp_path / "run", steps=3, weights=str(tmp_path / "model"))
    run_command(capsys, "export", run, "--to", "transformers", "--out", tmp_path / "export")
    assert_close(
        transformers.AutoModel.from_pretrained(tmp_path / "export")(IMAGES).pooler_output,
        api.load_backbone(run)(IMAGES),
    )


def test_a_recipes_large_rate_cannot_wreck_pretrained_weights(folder, tmp_path):
    source = train("simclr", folder, tmp_path / "source", steps=1, backbone="test_vit")
    settings = {"optimiser.name": "sgd", "optimiser.lr": 4.0, "optimiser.weight_decay": 0, "method.temperature": 0.01}
    run = train("simclr", folder, tmp_path / "run", steps=3, weights=str(source), **settings)
    before, after = (
        torch.nn.utils.parameters_to_vector(api.load_backbone(each).parameters()) for each in (source, run)
    )
    assert 0 < (after - before).norm() < 0.03
