"""The run folder's copy of the code. code/ holds the first version, and code/from_step_N/ the
whole of a later one."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from common import log
from common.errors import some

_PACKAGE = Path(__file__).parent
_LATER = "from_step_"


class CodeCopy:
    """Copies the code into `run_folder`, unless the copy that it continues from is the same.

    `resumed_folder` is the folder of the checkpoint that holds `step`.
    """

    def __init__(
        self, script: str | None, run_folder: Path, resumed_folder: Path, step: int
    ) -> None:
        last_version, stored = _last_version(resumed_folder / "code", step)
        # The script may not have imported a helper yet that it imported last time.
        paths = _beside_the_program(known=stored)
        paths |= {path.relative_to(_PACKAGE.parent): path for path in _PACKAGE.rglob("*.py")}
        if script:
            paths[Path(Path(script).name)] = Path(script)
        current = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}

        if step == 0 or resumed_folder != run_folder:
            self.folder = run_folder / "code"
        elif current == stored:
            self.folder = last_version
        else:
            self.folder = run_folder / "code" / f"{_LATER}{step}"
            if self.folder.exists():  # from an attempt that saved no further step
                shutil.rmtree(self.folder)
        if stored and current != stored:
            names = sorted({*stored, *current})
            changed = [name for name in names if stored.get(name) != current.get(name)]
            changed.sort(key=lambda name: name.parts[0] == _PACKAGE.name)  # the user's files first
            log.warn(f"the code has changed: {some(changed, 10)}. It is kept in {self.folder}")
        if current != stored or self.folder != last_version:
            for name, content in current.items():
                self._write(name, content)

    def add_late_imports(self) -> None:
        for name, path in _beside_the_program().items():
            if not (self.folder / name).exists():
                self._write(name, path.read_bytes())

    def _write(self, name: Path, content: bytes) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content)


def _last_version(code: Path, step: int) -> tuple[Path, dict[Path, bytes]]:
    """The copy that led to `step`, and its files."""
    endings = [path.name.removeprefix(_LATER) for path in code.glob(f"{_LATER}*")]
    starts = [int(ending) for ending in endings if ending.isdigit() and int(ending) <= step]
    folder = code / f"{_LATER}{max(starts)}" if starts else code
    names = [path.relative_to(folder) for path in folder.rglob("*.py") if step]
    own = [name for name in names if not name.parts[0].startswith(_LATER)]
    return folder, {name: (folder / name).read_bytes() for name in own}


def _beside_the_program(known: Iterable[Path] = ()) -> dict[Path, Path]:
    """The program, and the imported or `known` modules in its folder: {path in the copy: file}."""
    main = Path(getattr(sys.modules["__main__"], "__file__", "no file")).resolve()
    neighbours = {path.stem for path in main.parent.iterdir()} - {_PACKAGE.name}
    names = [Path(f"{main.stem}.py"), *(name for name in known if name.parts[0] != _PACKAGE.name)]
    for parts in (module.split(".") for module in list(sys.modules)):
        if parts[0] in neighbours:
            names += [Path(*parts).with_suffix(".py"), Path(*parts, "__init__.py")]
    return {name: main.parent / name for name in names if (main.parent / name).is_file()}
