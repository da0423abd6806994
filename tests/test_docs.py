"""The manual's commands and programs run as they are written, on small data, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest
from accelerate.commands.launch import launch_command_parser

from support import ROOT, write_classes
from viewmill.engine.cli import main
from viewmill.engine.configure import load_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = "--steps", "2", "--batch-size", "16", "--compile", "false", "--monitor.evaluations", "0"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_line(line, held):
    words = [word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)]
    if words[:2] == ["accelerate", "launch"]:  # launches have their own tests
        options = launch_command_parser().parse_args(words[2:])
        assert (ROOT / options.training_script).exists()
        words = ["viewmill", "train", *options.training_script_args]
    if words[0] == "make":
        assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif words[0] != "pip":
        assert words[0] == "viewmill"
        if words[1] == "train":
            domain = load_config(words[3])[1].domain
            backbone = {"images": "small", "text": held / "bert"}
            words += [*SHORT, *(["--backbone", str(backbone[domain])] if domain in backbone else [])]
        main(words[1:])


def test_the_commands_and_programs_run(held, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(held, tmp_path / "work"))
    write_classes(tmp_path / "work/photos/train", 6, 44)
    write_classes(tmp_path / "work/photos/test", 6, 20, seed=1)
    write_classes(tmp_path / "work/mixed", 3, 8).joinpath("class2").rename("mixed/unlabelled")
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            if "export runs/a" in line:
                shutil.rmtree("exported", ignore_errors=True)
            run_line(line, held)
        for program in blocks(page, "python"):
            exec(program, {})
        for recipe in blocks(page, "yaml"):
            (tmp_path / "own.yaml").write_text(recipe)
            load_config(tmp_path / "own.yaml")
    made = "runs/a/report.html", "runs/twins/backbone.safetensors", "top.csv", "sentence-model/modules.json"
    assert all((tmp_path / "work" / name).exists() for name in made)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert path.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings),
        ]
