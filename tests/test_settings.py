"""Settings explain themselves, and a repeated command resumes whatever an upgrade did to the recipes."""

import json
import shutil

import pytest
import yaml

from support import QUICK, assert_identical, final_state, interrupted_after, refusal, run_command
from viewmill import api
from viewmill.engine import recipes
from viewmill.engine.cli import build_parser
from viewmill.engine.configure import load_config
from viewmill.engine.recipes import recipe_names


@pytest.mark.parametrize("name", recipe_names())
def test_every_key_of_a_recipe_has_a_meaning_and_the_listing_is_a_recipe(name, tmp_path, capsys):
    shown = run_command(capsys, "recipes", name)
    config, method = load_config(name)
    view_names = [f"  {view}:" for view in config.views] if method.domain == "images" else []
    assert [line for line in shown.splitlines() if "  # " not in line and line not in view_names] == []
    (tmp_path / "copy.yaml").write_text(shown)
    assert load_config(tmp_path / "copy.yaml")[0].model_dump() == config.model_dump()


def test_awkward_values_are_listed_as_they_are(tmp_path, capsys):
    values = {"weights": "a: b # c\nd", "backbone": "007", "data": ["no", "[é], x"]}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"base": "simclr-tiny", **values}))
    assert yaml.safe_load(run_command(capsys, "recipes", tmp_path / "mine.yaml")).items() >= values.items()


def test_a_config_without_source_code_works():
    names = {"api": api}
    exec("class Config(api.MethodConfig):\n    weight: float = 1.0\n    'Of the loss.'", names)
    assert names["Config"](weight="2").weight == 2


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("optimizer.lr", "optimiser.lr"),
        ("weight_decay", "optimiser.weight_decay"),
        ("temperature", "method.temperature"),
        ("method.temprature", "method.temperature"),
        ("views.both.gray", "views.both.grey"),
        ("batchsize", "batch_size"),
        ("img_size", "image_size"),
    ],
)
def test_an_unknown_key_suggests_the_near_ones(typed, meant):
    with pytest.raises(api.UserError, match=f"Unknown key '{typed}'. Did you mean {meant}"):
        load_config("simclr-tiny", {typed: 1})


def test_lr_and_image_size():
    config, _ = load_config("swav-imagenet", {"lr": "1e-2", "image_size": "112"})
    assert config.optimiser.lr == 0.01
    assert [(view.size, view.blur.sigma) for view in config.views.values()] == [(112, (0.05, 1)), (48, (0.05, 1))]
    config, _ = load_config("swav-imagenet", {"image_size": 112, "views.local.size": 64})
    assert [view.size for view in config.views.values()] == [112, 64]
    with pytest.raises(api.UserError, match="images"):
        load_config("sgl-base", {"image_size": 32})
    with pytest.raises(api.UserError, match="not both"):
        load_config("simclr-tiny", {"lr": 1, "optimiser.lr": 2})


def test_another_backbone_does_not_inherit_the_recipes_options(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: simclr-tiny\nbackbone: test_vit\nbackbone_options: {depth: 1}\n")
    (tmp_path / "other.yaml").write_text("base: mine.yaml\nbackbone: resnet18\n")
    for recipe, flags, options in [
        ("mine.yaml", {"backbone": "test_vit", "backbone_options.num_heads": 1}, {"depth": 1, "num_heads": 1}),
        ("mine.yaml", {"backbone": "resnet18"}, {}),
        ("mine.yaml", {"weights": "runs/a"}, {}),
        ("other.yaml", {}, {}),
    ]:
        assert load_config(tmp_path / recipe, flags)[0].backbone_options == options


def test_data_may_be_repeated():
    options, _ = build_parser().parse_known_args(["train", "--recipe", "simclr-tiny", "--data", "a", "--data=b"])
    assert [path.name for path in load_config(options.recipe, {"data": options.data})[0].data] == ["a", "b"]


@pytest.mark.parametrize("value", ["2020-13-45", "!!bool maybe", "&a [*a]", "[" * 2000])
def test_values_that_yaml_cannot_read_get_a_message(tmp_path, value):
    (tmp_path / "mine.yaml").write_text(f"base: simclr-tiny\nseed: {value}\n")
    assert "mine.yaml" in refusal("recipes", tmp_path / "mine.yaml")
    assert "--seed" in refusal("train", "--recipe", "simclr-tiny", "--seed", value)


FLAGS = QUICK | {"steps": 4, "optimiser.weight_decay": 0.1}


@pytest.fixture(scope="module")
def runs(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    api.train("moco-v2-tiny", folder, root / "whole", **FLAGS)
    with pytest.MonkeyPatch.context() as patch:
        interrupted_after(patch, 2, lambda: api.train("moco-v2-tiny", folder, root / "stopped", **FLAGS))
    return root


@pytest.fixture(params=["this version", "version 0.1.0"])
def stopped(request, runs, tmp_path, monkeypatch):
    """A stopped run, after an upgrade that changed its recipe."""
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    if request.param == "version 0.1.0":
        record = json.loads((run / "run.json").read_text())
        del record["request"], record["network"], record["finished"], record["settings"]["triton"]
        (run / "run.json").write_text(json.dumps(record))
    upgraded = shutil.copytree(recipes.BUILT_IN, tmp_path / "recipes")
    with (upgraded / "moco-v2-tiny.yaml").open("a") as file:
        file.write("optimiser.lr: 0.5\nmethod.width: 24\nviews.both.solarise: 0.5\n")
    monkeypatch.setattr(recipes, "BUILT_IN", upgraded)
    return run


def test_a_repeated_command_resumes_with_the_stored_settings(folder, runs, stopped, capsys):
    api.train("moco-v2-tiny", folder, stopped, **FLAGS)
    assert "not 0.5" in capsys.readouterr().err
    assert_identical(final_state(stopped), final_state(runs / "whole"))


def test_what_the_user_changes_is_refused(folder, stopped, tmp_path):
    (tmp_path / "mine.yaml").write_text("base: moco-v2-tiny\nseed: 5\n")
    for recipe, flags, change in [
        ("moco-v2-tiny", {"lr": 0.5}, r"differs: optimiser\.lr was [\d.]+, now 0\.5\.$"),
        ("moco-v2-tiny", {"views.both.kornia": {"RandomInvert": {}}}, "RandomInvert"),
        (tmp_path / "mine.yaml", {}, r"differs: seed was 0, now 5\.$"),
        ("moco-v1-tiny", {}, "the recipe was moco-v2-tiny, now moco-v1-tiny"),
        ("byol-tiny", {}, "method.name was 'moco', now 'byol'"),
    ]:
        with pytest.raises(api.UserError, match=change):
            api.train(recipe, folder, stopped, **FLAGS | flags)


def test_a_run_of_the_first_simclr_tiny_resumes_with_its_head(folder, tmp_path, monkeypatch):
    released = shutil.copytree(recipes.BUILT_IN, tmp_path / "recipes")
    (released / "simclr-tiny.yaml").write_text(
        "base: parts/tiny\nepochs: 24\nmethod: {name: simclr, temperature: 0.15}"
    )
    # These flags hide several of the differences between simclr-tiny and simclr-cifar.
    flags = FLAGS | {"backbone": "small", "lr": 0.004, "views.both.grey": 0.2}
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(recipes, "BUILT_IN", released)
        whole = api.train("simclr-tiny", folder, tmp_path / "whole", **flags)
        interrupted_after(patch, 2, lambda: api.train("simclr-tiny", folder, run, **flags))
    record = json.loads((run / "run.json").read_text())
    del record["request"], record["settings"]["method"]["head"]
    (run / "run.json").write_text(json.dumps(record))
    assert_identical(final_state(api.train("simclr-tiny", folder, run, **flags)), final_state(whole))


def test_a_flag_that_is_left_out_differs_too(folder, runs):
    with pytest.raises(api.UserError, match="steps was 4, now None"):
        api.train("moco-v2-tiny", folder, runs / "whole", **QUICK | {"optimiser.weight_decay": 0.1})


def test_a_run_from_weights_names_their_network_and_resumes(folder, runs, tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text("base: simclr-tiny\nbackbone: resnet50\n")

    def train():
        return api.train(
            tmp_path / "mine.yaml", folder, tmp_path / "run", weights=str(runs / "whole"), steps=2, **QUICK
        )

    interrupted_after(monkeypatch, 1, train)
    assert yaml.safe_load((train() / "config.yaml").read_text())["backbone"] == "small"
