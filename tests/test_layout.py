"""Who may import whom, how long a file may be, and where released import paths lead."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys

import pytest
from common._moved import MOVED

from tests.helpers import ROOT, environment

SCRIPTS = sorted(ROOT.glob("train_*.py"))
METHOD_FILES = sorted(ROOT.glob("common/methods/*/*.py"))
CORE = sorted(set(ROOT.glob("common/**/*.py")) - set(ROOT.glob("common/methods/**/*.py")))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path) for path in [*SCRIPTS, *ROOT.glob("common/**/*.py")]}
each_file_of_a_method = pytest.mark.parametrize("path", SCRIPTS + METHOD_FILES, ids=module_name)


def imports(path):
    """The dotted names of ours that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"a copy of {path} could not follow a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.startswith(("common", "train_", "tests")))


def imported_modules(path):
    return {name if name in MODULES else name.rpartition(".")[0] for name in imports(path)}


def method_of(path):
    return path.stem.removeprefix("train_") if path in SCRIPTS else path.parent.name


def length(path):
    return len(path.read_text().splitlines())


def test_the_core_imports_only_itself_and_has_no_circle():
    graph = {module_name(path): imported_modules(path) for path in CORE}
    for module, imported in graph.items():
        assert imported <= graph.keys(), module
    graphlib.TopologicalSorter(graph).prepare()


@each_file_of_a_method
def test_a_method_imports_the_core_and_its_own_folder(path):
    own = {module_name(file) for file in METHOD_FILES if method_of(file) == method_of(path)}
    assert imported_modules(path) <= own | set(map(module_name, CORE))


@each_file_of_a_method
def test_a_copy_relies_on_no_private_name(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    attributes = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    foreign = [name for name in attributes if not name.startswith(("self.", "torch."))]
    private = {name for name in [*imports(path), *foreign] if re.search(r"\._[a-zA-Z]", name)}
    assert {name for name in private if not name.endswith("._replace")} == set()


def test_a_copy_beside_a_script_hides_no_standard_module():
    assert not {path.stem for path in METHOD_FILES} & sys.stdlib_module_names


def test_sizes():
    for script in SCRIPTS:
        assert length(script) <= (850 if script.stem == "train_mmvid" else 650), script
    assert [path for path in METHOD_FILES if length(path) > 300] == []


@pytest.mark.xfail(strict=True, reason="the core is over its aim of 5,000 lines")
def test_the_core_meets_its_aim():
    assert sum(map(length, CORE)) <= 5000


def test_the_core_grows_no_further():
    assert sum(map(length, CORE)) <= 7650


@pytest.mark.parametrize("old, new", MOVED.items())
def test_an_old_path_gives_the_same_object(old, new):
    path, _, name = old.partition(":")
    module, home = importlib.import_module(path), importlib.import_module(new)
    if name:
        assert getattr(module, name) is getattr(home, name)
    else:
        assert module is home and module.__spec__.name == new
        assert path not in MODULES, "no stub file"


def test_every_form_of_import_finds_an_old_path_in_a_new_process():
    program = """
import sys
import common.data.arrays
assert not any(name.startswith("common.methods") for name in sys.modules)
import common.nets.vqgan
from common import ridge
from common.data import text
from common.methods.neural.matrices import read_matrix
from common.nets import vqgan
from common.report import side_by_side
from common.methods.mmvid.report import tinted
from common.data.views import *
assert Box and colour_jitter
assert common.nets.vqgan is vqgan is sys.modules["common.methods.mmvid.vqgan"]
assert not hasattr(common.pictures, "no_such_name")
"""
    subprocess.run([sys.executable, "-c", program], env=environment(), check=True)
