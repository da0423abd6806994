"""The manual's commands and programs run as they are written, on small data, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from accelerate.commands.launch import launch_command_parser

from support import ROOT, TINY_VIT, write_classes
from viewmill.engine.cli import main
from viewmill.engine.configure import load_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = ["--steps", "2", "--batch-size", "16", "--compile", "false", "--monitor.evaluations", "0"]
SMALL_VIEWS = ["--image-size", "32"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shortened(words, held):
    """A `train` command's further flags, with which it is quick and downloads nothing."""
    if "--recipe" not in words:
        return [*SHORT, *SMALL_VIEWS, "--backbone", "small", "--teacher", TINY_VIT]
    recipe = words[words.index("--recipe") + 1]
    if recipe.endswith("-tiny"):
        return SHORT
    _, method = load_config(recipe)
    by_domain = {"images": [*SMALL_VIEWS, "--backbone", "small"], "text": ["--backbone", str(held / "bert")]}
    return [*SHORT, *by_domain.get(method.domain, [])]


def draw_few_images(script, folder):
    with mock.patch.object(sys, "argv", [script, folder]):
        runpy.run_path(str(ROOT / script))
    for path in Path(folder).rglob("*-??*.png"):  # those numbered 10 and up
        path.unlink()


def run_line(line, held):
    words = [word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)]
    if words[:2] == ["accelerate", "launch"]:  # launches have their own tests
        options = launch_command_parser().parse_args(words[2:])
        assert options.training_script == ("viewmill.train" if options.module else "train.py")
        words = ["viewmill", "train", *options.training_script_args]
    match words:
        case ["make", target]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["python", script, folder]:
            draw_few_images(script, folder)
        case ["viewmill", "train", *_]:
            main([*words[1:], *shortened(words, held)])
        case ["viewmill", *arguments]:
            main(arguments)
        case _:
            assert words[0] == "pip"


def test_the_commands_and_programs_run(held, tmp_path, monkeypatch):
    work = shutil.copytree(held, tmp_path / "work")
    monkeypatch.chdir(work)
    write_classes(work / "photos/train", 4, 16)
    write_classes(work / "photos/test", 4, 5, seed=1)
    write_classes(work / "mixed", 3, 8).joinpath("class2").rename("mixed/unlabelled")
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            run_line(line, held)
        for program in blocks(page, "python"):
            exec(program, {})
        for recipe in blocks(page, "yaml"):
            (tmp_path / "own.yaml").write_text(recipe)
            load_config(tmp_path / "own.yaml")
    made = "predictions.csv", "runs/twins/backbone.safetensors", "top.csv", "sentence-model/modules.json"
    assert all((work / name).exists() for name in made)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
