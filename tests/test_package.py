"""The installed package, copies of the scripts, and the names that copies rely on."""

import ast
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, column, environment, newest
from tests.stages import make_stage
from tests.test_launch import finish, launch

SCRIPTS = sorted(ROOT.glob("train_*.py"))
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
SECTIONS = ["flags", "samples", "model", "loss", "evaluation", "loop", "prediction and export"]
NAMES = """TINY parse_args check_flags Samples restore evaluate pictures validate eval_checkpoint
    train predict export main""".split()


def defined(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


@each_script
def test_the_scripts_have_one_shape(script):
    text = script.read_text()
    assert [title for title in re.findall(r"# -+ (.+)", text) if title in SECTIONS] == SECTIONS
    assert [name for name in defined(script) if name in NAMES] == NAMES
    nodes = list(ast.walk(ast.parse(text)))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.alias)}
    used |= {part for n in nodes if isinstance(n, ast.ImportFrom) for part in n.module.split(".")}
    private = {name for name in used if re.match("_[a-zA-Z]", name)} - {"_replace"}
    assert not private, "a copy could not rely on these"


def signature(function):
    """Without annotations, whose spelling depends on the Python version."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return re.sub(r"\w+\.<locals>\.| at 0x\w+", "", str(inspect.Signature(bare)))


def public_names():
    for path in sorted(ROOT.glob("common/**/[!_]*.py")):
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in dict.fromkeys(defined(path)):
            if name.startswith("_") or name not in vars(module):
                continue
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            is_own = getattr(value, "__module__", None) == module.__name__
            yield title + signature(value) if is_own and inspect.isfunction(value) else title
            for member, method in vars(value).items() if is_own and inspect.isclass(value) else []:
                if inspect.isfunction(method) and (member == "__init__" or member[0] != "_"):
                    is_written_here = method.__code__.co_filename == str(path)
                    yield from [f"{title}.{member}{signature(method)}"] * is_written_here


def test_public_names_change_only_on_purpose():
    """Users' copies depend on every line of that file. Add lines, or optional arguments."""
    assert list(public_names()) == (ROOT / "tests/public_names.txt").read_text().splitlines()


@pytest.mark.slow
@each_script
def test_a_copy_runs_on_two_ranks_and_resumes(script, tmp_path):
    stage = make_stage(script.stem.removeprefix("train_"), tmp_path / "data")
    shutil.copy(script, tmp_path / "my idea.py")
    finish(launch("my idea.py", *stage.command(2), "--stop_after", 2, cwd=tmp_path))
    (folder,) = (tmp_path / "runs/my idea").iterdir()
    finish(launch("my idea.py", "--resume", folder, "--nproc", 1, "--stop_after", 3, cwd=tmp_path))
    assert len(column(folder, "loss")) == 3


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
