"""Seeded mutations of recipes, run.json and weight metadata give the clean result or a message, never a traceback.

VIEWMILL_MUTATIONS sets the number of each kind.
"""

import json
import os
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support import QUICK, ROOT, assert_identical, final_state, interrupted_after, train
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.explain import annotated_yaml
from viewmill.engine.recipes import recipe_names
from viewmill.engine.reporting import report_page

PINNED_ON = {"simcse-supervised": "sentences.txt", "graphcl": "shapes", "gcc": "dyads.csv", "sgl": "pairs.csv"}
SEEDS = range(int(os.environ.get("VIEWMILL_MUTATIONS", 6)))
VALUES = [None, True, -1, 0, 1, 3, 0.5, 1e30, float("nan"), "", "x", "~x/\0", [], [1], ["a", None], {}, {"a": 1}]
SCRAPS = [b"", b"\0", b"\xe9", b'"', b"[", b"}", b":", b"\n", b"\t", b"-", b"9", b"&a ", b"*a", b"!!", b"2020-13-45"]


def entries(document):
    """Each container in the document, with each of its keys."""
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield document, key
            yield from entries(document[key])


def mutated(document, write, seed):
    """The document's bytes, with one entry changed, renamed or dropped, or with its text damaged."""
    generator = random.Random(seed)
    document = json.loads(json.dumps(document))
    kind = generator.choice(["value", "value", "value", "drop", "rename", "text", "cut"])
    holder, key = generator.choice(list(entries(document)))
    if kind == "value":
        holder[key] = generator.choice(VALUES)
    elif kind == "rename" and isinstance(holder, dict):
        holder[generator.choice([f"{key}s", f"{key}.a", 7, None])] = holder.pop(key)
    elif kind == "drop":
        del holder[key]
    text = write(document).encode()
    place = generator.randrange(len(text))
    if kind == "text":
        return text[:place] + generator.choice(SCRAPS) + text[place + 1 :]
    return text[:place] if kind == "cut" else text


@pytest.fixture(scope="module")
def runs(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train("simclr", folder, root / "whole", steps=2)
    with pytest.MonkeyPatch.context() as patch:
        interrupted_after(patch, 1, lambda: train("simclr", folder, root / "stopped", steps=2))
    return root


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_recipes(folder, tmp_path, seed):
    generator = random.Random(seed)
    name = generator.choice([name for name in recipe_names() if name.endswith(("-tiny", "-base"))])
    settings = load_config(name)[0].model_dump(mode="json")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_bytes(mutated(settings, lambda document: yaml.safe_dump(document, sort_keys=False), seed))
    with suppress(api.UserError):
        config, method = load_config(recipe)
        assert yaml.safe_load(annotated_yaml(config)) == config.model_dump(mode="json")
        if method.domain == "images":
            assert (api.train(recipe, folder, tmp_path / "run", steps=1, **QUICK) / "backbone.safetensors").exists()


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_run_records(folder, runs, tmp_path, seed, capsys):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    record = mutated(json.loads((run / "run.json").read_text()), json.dumps, seed)
    (run / "run.json").write_bytes(record)
    if seed % 4 == 0:  # a report takes a second
        with suppress(api.UserError):
            assert "</html>" in report_page(run)
    try:
        train("simclr", folder, run, steps=2)
    except api.UserError:
        assert (run / "run.json").read_bytes() == record
        return
    if "keeps the settings that it began with" not in capsys.readouterr().err:
        assert_identical(final_state(run), final_state(runs / "whole"))


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_weight_metadata(folder, held, runs, tmp_path, seed):
    """Files of version 0.1.0 have no checksum, so a change that leaves them valid gives other, finite features."""
    stored = [(ROOT / f"tests/formats/v1/{name}.safetensors", held / data) for name, data in PINNED_ON.items()]
    ours = [(runs / "whole/backbone.safetensors", folder / "class0")] * len(stored)
    source, data = random.Random(f"source {seed}").choice(stored + ours)
    with safe_open(source, "pt") as file:
        metadata = file.metadata()
    metadata["viewmill"] = mutated(json.loads(metadata["viewmill"]), json.dumps, seed).decode(errors="replace")
    if seed % 4:
        metadata.pop("viewmill_crc32", None)
    save_file(load_file(source), tmp_path / "weights.safetensors", metadata)
    with suppress(api.UserError):
        features = api.embed(tmp_path / "weights.safetensors", data).embeddings
        assert np.isfinite(features).all()
        if "viewmill_crc32" in metadata:
            assert np.array_equal(features, api.embed(source, data).embeddings)
