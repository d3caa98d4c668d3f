"""The installed package, and copies of the scripts."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, assert_same_run, column, environment, newest, run
from tests.stages import make_stage
from tests.test_launch import finish, launch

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


@pytest.mark.slow
@each_script
def test_a_copy_runs_on_two_ranks_and_resumes(script, tmp_path):
    stage = make_stage(script.stem.removeprefix("train_"), tmp_path / "data")
    shutil.copy(script, tmp_path / "my idea.py")
    finish(launch("my idea.py", *stage.command(2), "--stop_after", 2, cwd=tmp_path))
    (folder,) = (tmp_path / "runs/my idea").iterdir()
    finish(launch("my idea.py", "--resume", folder, "--nproc", 1, "--stop_after", 3, cwd=tmp_path))
    assert len(column(folder, "loss")) == 3


@pytest.mark.slow
@each_script
def test_any_file_of_a_method_can_be_copied_beside_its_script(script, tmp_path):
    method = script.stem.removeprefix("train_")
    stage = make_stage(method, tmp_path / "data")
    flags = [*stage.command(), "--stop_after", 4]  # which includes an evaluation
    run(script, *flags, "--out_dir", tmp_path / "original")
    source = script.read_text()
    package = f"common.methods.{method}"
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    edits = []  # (file, import line, what the user makes of it)
    for node in imports:
        start = f"from {node.module} import"
        if node.module == package:
            edits += [
                (alias.name, "\n\n# ---", f"\nimport {ast.unparse(alias)}\n\n# ---")
                for alias in node.names
            ]
        elif node.module.startswith(package):
            name = node.module.removeprefix(f"{package}.")
            edits.append((name, start, f"from {name} import"))
    names = [name for name, *_ in edits]
    assert names and len(names) == len(set(names)), "one import for each file"

    for name, old, new in edits:
        (folder := tmp_path / f"with {name}").mkdir()
        shutil.copy(ROOT / "common/methods" / method / f"{name}.py", folder)
        (folder / "idea.py").write_text(source.replace(old, new, 1))
        run(folder / "idea.py", *flags, "--out_dir", folder / "run")
        assert (folder / "run/code" / f"{name}.py").exists()
        assert_same_run(tmp_path / "original", folder / "run")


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
@each_script
def test_an_installed_command_starts_its_demo(installed, script, tmp_path):
    command = [installed / "bin" / script.stem.replace("_", "-"), "--stop_after", "2"]
    command += ["--vae_iters", "2"] if "mmvid" in script.name else []
    subprocess.run(
        command, cwd=tmp_path, env=environment(PYTHONPATH=os.fspath(installed)), check=True
    )
    (folder,) = tmp_path.glob("runs/*/*")
    assert newest(folder)["step"] == 2
    assert (folder / "code" / script.name).read_text() == script.read_text()
