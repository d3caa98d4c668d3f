"""The installed package, and copies of the scripts."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, assert_same_run, environment, newest, run
from tests.stages import make_stage

SCRIPTS = sorted(ROOT.glob("train_*.py"))
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
SECTIONS = ["flags", "samples", "model", "loss", "evaluation", "loop", "prediction and export"]
NAMES = """parse_args Samples restore evaluate validate eval_checkpoint train predict export
    main""".split()


@each_script
def test_the_scripts_have_one_shape(script):
    text = script.read_text()
    assert [title for title in re.findall(r"# -+ (.+)", text) if title in SECTIONS] == SECTIONS
    defined = re.findall(r"^(?:def|class) (\w+)", text, re.MULTILINE)
    assert [name for name in defined if name in NAMES] == NAMES


@each_script
def test_a_script_imports_few_modules_and_nothing_subclasses_the_parser(script):
    assert len(re.findall(r"^from common", script.read_text(), re.MULTILINE)) <= 12
    for path in [script, *ROOT.glob(f"common/methods/{script.stem.removeprefix('train_')}/*.py")]:
        assert not re.search(r"class \w+\(.*Parser\)", path.read_text())


@pytest.mark.slow
@each_script
def test_a_copy_runs_with_copies_of_its_methods_files_beside_it(script, tmp_path):
    method = script.stem.removeprefix("train_")
    stage = make_stage(method, tmp_path / "data")
    flags = [*stage.command(), "--stop_after", 4]  # which includes an evaluation
    run(script, *flags, "--out_dir", tmp_path / "original")
    (folder := tmp_path / "my idea").mkdir()
    for path in [script, *ROOT.glob(f"common/methods/{method}/[!_]*.py")]:
        source = path.read_text().replace(f"from common.methods.{method}.", "from ")
        source = re.sub(
            rf"from common.methods.{method} import (?:\(([^)]*)\)|(.*))", _import, source
        )
        (folder / path.name).write_text(source)
    run(folder / script.name, *flags, "--out_dir", folder / "run")
    assert (folder / "run/code/data.py").exists()
    assert_same_run(tmp_path / "original", folder / "run")


def _import(found):
    return "import " + " ".join((found[1] or found[2]).split()).rstrip(",")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel's content, in a folder of its own. It uses this environment's other packages."""
    pytest.importorskip("setuptools", minversion="70.1")  # which builds wheels by itself
    folder = tmp_path_factory.mktemp("package")
    source = shutil.copytree(ROOT / "common", folder / "source/common").parent
    for path in [*SCRIPTS, ROOT / "pyproject.toml", ROOT / "requirements.txt", ROOT / "README.md"]:
        shutil.copy(path, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run(
        [*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, source], check=True
    )
    (wheel,) = folder.glob("*.whl")
    sources = {str(path.relative_to(ROOT)) for path in [*SCRIPTS, *ROOT.glob("common/**/*.py")]}
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
    subprocess.run([*pip, "install", *offline, "--target", folder / "site", wheel], check=True)
    shutil.rmtree(source)
    return folder / "site"


@pytest.mark.slow
def test_an_installed_command_starts_its_demo(installed, tmp_path):
    assert all((installed / "bin" / path.stem.replace("_", "-")).exists() for path in SCRIPTS)
    command = [installed / "bin/train-tagger", "--stop_after", "2"]
    subprocess.run(
        command, cwd=tmp_path, env=environment(PYTHONPATH=os.fspath(installed)), check=True
    )
    (folder,) = tmp_path.glob("runs/*/*")
    assert newest(folder)["step"] == 2
    assert (folder / "code/train_tagger.py").read_text() == (ROOT / "train_tagger.py").read_text()
