"""Who may import whom."""

import ast
import graphlib
import sys

import pytest

from tests.helpers import ROOT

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


def test_the_core_imports_only_itself_and_has_no_circle():
    graph = {module_name(path): imported_modules(path) for path in CORE}
    for module, imported in graph.items():
        assert imported <= graph.keys(), module
    graphlib.TopologicalSorter(graph).prepare()


@each_file_of_a_method
def test_a_method_imports_the_core_and_its_own_folder(path):
    own = {module_name(file) for file in METHOD_FILES if method_of(file) == method_of(path)}
    assert imported_modules(path) <= own | set(map(module_name, CORE))


def test_a_copy_beside_a_script_hides_no_standard_module():
    assert not {path.stem for path in METHOD_FILES} & sys.stdlib_module_names
