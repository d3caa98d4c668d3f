"""The manual's commands parse, its links resolve, and its code runs."""

import argparse
import importlib
import re
import shlex

import numpy as np
import pytest
from PIL import Image

from common import backbones, resume
from common.data import tables
from common.errors import UserError
from tests.helpers import ROOT, column, newest, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = sorted(ROOT.glob("train_*.py"))


def commands(text):
    """Each (script, flags), with the text's own shell variables filled in."""
    text = re.sub(r"\\+\n", " ", text)
    for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE):
        text = text.replace(f"${name} ", f"{value} ").replace(f"${name}\n", f"{value}\n")
    for script, flags in re.findall(r"(?:launch\.sh |`)(train_\w+)\.py([^`|\n]*)", text):
        # launch.sh takes this flag for itself.
        yield script, shlex.split(re.sub(r"--max-restarts \d+", "", flags), comments=True)


@pytest.mark.parametrize("page", PAGES + SCRIPTS, ids=lambda path: path.name)
def test_commands_parse(page, monkeypatch):
    monkeypatch.setattr(resume, "read_args", lambda source: {})  # the files do not exist
    monkeypatch.setattr(tables, "read_text", lambda *arguments: "")
    monkeypatch.setattr("common.data.files.count_files", lambda *arguments, **options: 100)
    monkeypatch.setattr(backbones, "nearest_size", lambda source, flag, side: side)  # a download
    text = page.read_text() if page in PAGES else importlib.import_module(page.stem).__doc__
    found = [command for command in commands(text) if "--help" not in command[1]]
    assert found or page in PAGES
    for script, flags in found:
        try:
            assert f"train_{importlib.import_module(script).parse_args(flags).method}" == script
        except UserError as error:  # past the parser, a script may look at the weights
            assert "no such checkpoint" in str(error)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_page_names_only_flags_that_exist(script, monkeypatch):
    known, add = set(), argparse._ActionsContainer.add_argument

    def note(container, *flags, **options):
        known.update(flags)
        return add(container, *flags, **options)

    monkeypatch.setattr(argparse._ActionsContainer, "add_argument", note)
    importlib.import_module(script.stem).parse_args([])
    page = (ROOT / "docs" / f"{script.stem.removeprefix('train_')}.md").read_text()
    assert set(re.findall(r"(?<![\w-])--[a-z]\w+\b(?!\*)", page)) - known <= {"--help", "--slow"}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_help(script, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(script.stem).parse_args(["--help"])
    said = capsys.readouterr().out
    first, rest = said.partition("most needed:")[2].split("what to do:")
    assert 10 <= len(re.findall(r"^  --", first, re.MULTILINE)) <= 14
    assert "logging and saving:" in rest and said.count("\n  --batch_size ") == 1


@pytest.fixture(scope="module")
def blocks():
    text = (ROOT / "docs/new-experiment.md").read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def photos(tmp_path):
    """A bright sky over dark ground."""
    rng = np.random.default_rng(0)
    (folder := tmp_path / "photos").mkdir()
    for number in range(60):
        pixels = rng.integers(100, size=(32, 32, 3), dtype=np.uint8)
        pixels[:12] += 150
        Image.fromarray(pixels).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text("sky" if number % 2 else "ground")
    return folder


def test_the_new_method_learns_on_two_ranks_and_resumes(blocks, photos, tmp_path):
    (script := tmp_path / "rotation.py").write_text(blocks[2])
    flags = ["--photos", photos, "--batch_size", 8, "--epochs", 3, "--workers", 0]
    run(script, *flags, "--out_dir", tmp_path / "run", "--nproc", 2, "--stop_after", 4)
    said = run(script, "--resume", tmp_path / "run", "--nproc", 1).stdout
    assert re.match(r"val/accuracy 1.* to .*, against 0.25 for guessing", said.splitlines()[-2])
    assert column(tmp_path / "run", "val/accuracy")[-1] == 1


def test_the_changed_loss_trains(blocks, photos, tmp_path):
    source = (ROOT / "train_tagger.py").read_text()
    anchors = ['    add("--margin"', "            if run.backward(loss):"]
    for block, anchor in zip(blocks, anchors, strict=False):
        source = source.replace(anchor, block + anchor)
    (script := tmp_path / "smooth_tagger.py").write_text(source)
    flags = ["--preset", "tiny", "--imgs_train", photos, "--batch_size", 8, "--smoothing", 1]
    run(script, *flags, "--out_dir", tmp_path, "--log_every", 1, "--stop_after", 2)
    assert newest(tmp_path)["args"]["smoothing"] == 1
    assert min(column(tmp_path, "loss")) >= 2 * np.log(2) - 1e-6  # the floor for targets of a half
