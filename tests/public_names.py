"""The names and flags that users' programs may rely on. public_names.txt has a line for each.

python -m tests.public_names      adds today's names to that file
python tests/public_names.py      prints those of the `common` and the scripts in $PYTHONPATH
"""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import re
from pathlib import Path

import common

ROOT = Path(common.__file__).parent.parent
FILE = Path(__file__).with_suffix(".txt")


def defined(nodes):
    """The names that these statements define. Imports do not count."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith(("common.", "train_"))


@functools.cache
def members(kind):
    """A class's methods, properties and fields, and the attributes that its methods set."""
    names = []
    for base in filter(is_ours, kind.__mro__):
        (tree,) = ast.parse(inspect.getsource(base)).body
        names += defined(tree.body)
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()):
                    names.append(name)
                case ast.Call(func=ast.Attribute(attr="register_buffer"), args=[name, *_]):
                    names += [name.value] if isinstance(name, ast.Constant) else []
    return {name for name in names if not name.startswith("_") or name.endswith("__")}


def parameters(value):
    """Those of our functions and record classes, without annotations. None for anything else."""
    if inspect.isclass(value):
        has_arguments = dataclasses.is_dataclass(value) or issubclass(value, tuple)
    else:
        has_arguments = inspect.isroutine(inspect.unwrap(value)) if callable(value) else False
    if not (has_arguments and is_ours(value)):
        return None
    found = inspect.signature(value).parameters.values()
    return [each.replace(annotation=each.empty) for each in found]


def spelled(arguments):
    if arguments is None:
        return ""
    return re.sub(r"\w+\.<locals>\.| at 0x\w+", "", str(inspect.Signature(arguments)))


@functools.cache
def flags(script):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        importlib.import_module(script).parse_args(["--help"])
    return re.findall(r"^  (--?\w+)", text.getvalue(), re.MULTILINE)


def public_names():
    for path in [*ROOT.glob("common/**/*.py"), *ROOT.glob("train_*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        if any(part.startswith("_") for part in parts):
            continue
        module = importlib.import_module(".".join(parts))
        if len(parts) == 1:
            yield from (f"{module.__name__} {flag}" for flag in flags(module.__name__))
        for name in set(defined(ast.parse(path.read_text()).body)):
            if name.startswith("_") or name not in vars(module):
                continue
            value, title = getattr(module, name), f"{module.__name__}:{name}"
            yield title + spelled(parameters(value))
            for member in members(value) if inspect.isclass(value) else []:
                yield f"{title}.{member}{spelled(parameters(getattr(value, member, None)))}"


def still_holds(line):
    """Whether a line's name resolves today, with its arguments and at most new optional ones."""
    if ":" not in line:
        script, flag = line.split()
        return flag in flags(script)
    module, name, member, arguments = re.fullmatch(r"(.+?):(\w+)\.?(\w*)(.*)", line).groups()
    if not hasattr(importlib.import_module(module), name):
        return False
    value = getattr(importlib.import_module(module), name)
    if member:
        if member not in members(value):
            return False
        value = getattr(value, member, None)
    if not arguments:
        return True
    today = parameters(value)
    while today and spelled(today) != arguments and today[-1].default is not today[-1].empty:
        today.pop()
    return spelled(today) == arguments


if __name__ == "__main__":
    if __package__:
        FILE.write_text("\n".join(sorted({*FILE.read_text().splitlines(), *public_names()})) + "\n")
    else:
        print("\n".join(sorted(public_names())))
