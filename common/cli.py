"""The command line. Each layer overrides the one before: defaults (the published recipe), preset,
the settings stored with a checkpoint, the `--config` file, and the flags themselves."""

import argparse
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NoReturn

from common import checkpoint, flags, machine, resume
from common._run import config, folder, hints
from common.data.tables import read_yaml
from common.errors import UserError, refuse_if

# What a resumed run does with a flag:
#   fixed    defines the run; a change is refused
#   free     is stored, and may change
#   machine  the same, but eval, predict and export do not inherit it
#   action   belongs to one command, and is never stored
_Kind = Literal["fixed", "free", "machine", "action"]
_UNSET = object()
_ADDING = (argparse._AppendAction, argparse._CountAction)  # these add to the value that they find


@dataclass
class _Flags:
    """What the rest of `common` needs to know about the command line, as `args._flags`."""

    kinds: dict[str, _Kind]  # of the flags that a run stores
    batch_per_process: bool
    training: bool
    parallel: bool
    chosen: set[str]  # typed, or given in a config file with another value than the preset's
    notes: list[str]
    paths: set[str]  # the flags whose values are absolute paths, which may move
    data: set[str]  # the flags in groups whose title starts with "data"
    run_files: Sequence[str]
    script: str | None = None  # the file that defines `parse_args`


def note_idle(args: Namespace, names: str, reason: str) -> None:
    """Say at start-up that these flags have no effect, if the user set any. * is a wildcard."""
    notes = args._flags.notes
    for name in sorted(args._flags.chosen):
        start = f"--{name} has no effect "
        is_named = any(fnmatchcase(name, pattern) for pattern in names.split())
        if is_named and not any(note.startswith(start) for note in notes):
            notes.append(start + reason)


def _holds_paths(action: argparse.Action, args: Namespace) -> bool:
    value = getattr(args, action.dest, None)
    values = value if isinstance(value, list) else [value]
    are_paths = [isinstance(item, str | Path) and os.path.isabs(item) for item in values]
    return action.type not in (None, str) and bool(values) and all(are_paths)


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that already has the shared flags.

    `method` marks checkpoints, so that another method's are refused. With none of `data_flags`
    given, `args.demo` is true. `length` is "epochs" or "iters". Modes outside `train_modes` read
    `--checkpoint`, or the first given of `checkpoint_flags`. Of those, only "eval" runs on several
    ranks, unless a script adds to `parallel_modes`. To `run_files` it adds the names or patterns
    that it writes into a run folder, so that a folder with such files of the user's is refused.
    """

    def __init__(
        self,
        description: str | None,
        method: str,
        presets: dict[str, dict[str, Any]],
        data_flags: Sequence[str],
        modes: Sequence[str] = ("train", "eval", "predict", "export"),
        train_modes: Sequence[str] = ("train",),
        length: Literal["epochs", "iters"] = "epochs",
        batch_per_process: bool = False,
        checkpoint_flags: Sequence[str] = ("checkpoint",),
    ) -> None:
        super().__init__(
            description=description,
            usage="%(prog)s [flags]",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.method = method
        self.data_flags = data_flags
        self.presets = {"paper": {}, **presets}
        self.modes = modes
        self.train_modes = train_modes
        self.parallel_modes = [*train_modes, "eval"]
        self.run_files = list(folder.RUN_FILES)
        self.batch_per_process = batch_per_process
        self.checkpoint_flags = checkpoint_flags
        self.notes: list[str] = []  # warnings to give at start-up
        self._groups: dict[str, argparse._ArgumentGroup] = {}
        self._kinds: dict[str, _Kind] = {}
        self._used_in: dict[str, Sequence[str]] = {}
        self._data_names: set[str] = set()
        self._aliases: dict[str, tuple[str, Callable[[Any, Namespace], Any]]] = {}
        self._ignored: dict[str, str] = {}
        flags.add_shared(self, length, self.parallel_modes, batch_per_process)

    def group(
        self, title: str, kind: _Kind = "fixed", modes: Sequence[str] | None = None
    ) -> Callable[..., None]:
        """Return `add(flag, default, help, **argparse_options)` for flags that act in `modes`."""
        if title not in self._groups:
            self._groups[title] = self.add_argument_group(title)

        def add(flag: str, default: Any, help: str, **options: Any) -> None:
            if options.get("action") == "store_true" or options.get("type") is bool:
                options = {**options, "action": "store", "type": flags.boolean}  # takes false too
            if options.get("type") is flags.boolean:
                options = {"nargs": "?", "const": True, "metavar": "BOOL", **options}
            elif "choices" not in options and options.get("action", "store") == "store":
                options.setdefault("metavar", "PATH" if options.get("type") is flags.path else "X")
            action = self._groups[title].add_argument(flag, default=default, help=help, **options)
            self._kinds[action.dest] = kind
            self._used_in[action.dest] = modes or self.modes
            if title.startswith("data"):
                self._data_names.add(action.dest)

        return add

    def alias(
        self, spelling: str, flag: str, convert: Callable[[Any, Namespace], Any] | None = None
    ) -> None:
        """Accept a published spelling. `convert(value, args)` turns it into the flag's units."""
        target = self._option_string_actions[flag]
        name = spelling.lstrip("-")
        options: dict[str, Any] = {
            key: getattr(target, key) for key in ("type", "nargs", "const", "choices")
        }
        add = self.group("published spellings", kind="action")
        add(spelling, None, f"sets {flag}", dest=name, **options)
        self._aliases[name] = (target.dest, convert or (lambda value, args: value))

    def ignore(self, spelling: str, reason: str) -> None:
        """Accept a published flag that has no meaning here, and say so when it is used."""
        add = self.group("published spellings", kind="action")
        add(spelling, None, f"no effect: {reason}", nargs="*")
        self._ignored[self._option_string_actions[spelling].dest] = reason

    def resolve(self, argv: Sequence[str] | None = None) -> Namespace:
        """Parse. Beside the flags, the result has `method`, `demo` and `given` (the names of the
        flags on the command line or in the config file)."""
        required = [each for each in self._actions if each.required]
        for action in required:  # a config file or a resumed run may supply it
            action.required = False
        typed = self._explicit(sys.argv[1:] if argv is None else argv)
        from_file = self._from_file(typed["config"]) if typed.get("config") else {}
        given = {**from_file, **typed}
        if out_dir := self.run_folder(given):
            given["out_dir"] = out_dir
        if str(given.get("resume")).lower() in resume._OFF:
            del given["resume"]
        mode = given.get("mode") or self.default_mode(given)
        training = mode in self.train_modes
        if training:
            stored = self._stored_by_resumed_run(given)
        else:
            paths = [given[name] for name in self.checkpoint_flags if given.get(name)]
            refuse_if(not paths, f"--mode {mode} needs --checkpoint: a file or a run folder")
            given["checkpoint"] = paths[0]
            stored = self._stored(paths[0], ("fixed", "free"))

        demo = not any({**stored, **given}.get(name) for name in self.data_flags)
        preset = given.get("preset") or stored.get("preset")
        preset = preset or (self.demo_preset(given) if demo and training else "paper")
        defaults = {each.dest: each.default for each in self._actions if each.dest != "help"}
        recipe = self.presets.get(preset, {})  # a stored run may name one that this script lacks
        defaults |= {name.replace("-", "_"): value for name, value in recipe.items()}
        defaults["mode"] = mode
        args = Namespace(**{**defaults, **stored, **given})
        set_by_alias = self._apply_aliases(args, given, typed)
        for action in required:
            refuse_if(getattr(args, action.dest) is None, f"--{action.dest} is needed")
        refuse_if(mode == "predict" and not args.input, "--mode predict needs --input")
        refuse_if(mode == "export" and not args.output, "--mode export needs --output")

        kinds = {name: self._kinds.get(name, "fixed") for name in vars(args)}
        if args.workers is None:  # not stored, so that it follows the machine
            args.workers, kinds["workers"] = machine.loader_workers(), "action"
        stored_kinds = {name: kind for name, kind in kinds.items() if kind != "action"}
        args._flags = _Flags(
            kinds={**stored_kinds, "preset": "free"},
            batch_per_process=self.batch_per_process,
            training=training,
            parallel=mode in self.parallel_modes,
            chosen={name for name in given if name in typed or given[name] != defaults[name]},
            notes=self.notes + self._idle_notes(given, typed, mode),
            paths={each.dest for each in self._actions if _holds_paths(each, args)},
            data=self._data_names,
            run_files=self.run_files,
        )
        args.preset = preset
        args.method = self.method
        args.demo = demo
        args.given = set(given) | set_by_alias
        return args

    def inherit(self, args: Namespace, source: str | None, names: Sequence[str]) -> None:
        """Take the flags in `names` from one of our checkpoints, unless the user gave them.

        If `source` is gone or None, they come from the run that this command continues, if any.
        """
        if resume._source(args.resume, args.out_dir):
            return  # the run has its own
        run_folder = Path(args.out_dir or resume._default_folder())
        if not (source and os.path.exists(source)) and checkpoint.newest(run_folder):
            source = str(run_folder)  # it has stored what it took from there
        stored = self._stored(source, ("fixed",)) if source else {}
        for name, value in stored.items():
            if name in names and name not in args.given:
                setattr(args, name, value)

    def read_config(self, path: str) -> dict[str, Any]:
        """A config file as {flag name: value}. Override this to read another layout."""
        values = read_yaml(path)
        if not isinstance(values, dict | None):
            raise UserError(f"{path}: expected lines of the form 'flag: value'")
        return values or {}

    def run_folder(self, given: dict[str, Any]) -> str | None:
        """The folder that the given flags name. Override this if others than --out_dir can."""
        return given.get("out_dir")

    def default_mode(self, given: dict[str, Any]) -> str:
        """The mode of a command that has no --mode."""
        return "train"

    def demo_preset(self, given: dict[str, Any]) -> str:
        """The preset of a run that is given no data."""
        return "tiny"

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.removeprefix('argument ')} (see --help)")

    def format_help(self) -> str:
        """The method's own flags come before the shared ones, each with its default."""
        data = [title for title in self._groups if title.startswith("data")]
        first = ["options", "what to do", *data]
        last = ["machine", "logging and saving", "published spellings"]
        order = [*first, *(title for title in self._groups if title not in first + last), *last]
        places: dict[str | None, int] = {title: place for place, title in enumerate(order)}
        self._action_groups.sort(key=lambda group: places.get(group.title, len(first)))
        for action in self._actions:
            if action.default not in (None, [], argparse.SUPPRESS):
                values = action.default if isinstance(action.default, list) else [action.default]
                note = f" [{' '.join(map(str, values))}]"
                action.help = (action.help or "").removesuffix(note) + note
        return super().format_help()

    def _explicit(self, argv: Sequence[str]) -> dict[str, Any]:
        """The values of the flags in `argv`, without any defaults."""
        known = self._option_string_actions
        spellings = {f"--{each.dest}": flag for flag, each in known.items() if each.nargs != 0}
        spellings |= {config.with_underscores(flag): flag for flag in known if flag[:2] == "--"}
        words = []
        for word in argv:
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                flag = config.with_underscores(flag)
                if flag not in spellings:
                    similar = hints.similar_flag(flag, known, self.data_flags)
                    self.error(f"unknown flag {flag}" + (f"; try {similar}" if similar else ""))
                flag = spellings[flag]
            words.append(flag + equals + value)
        blank = {each.dest: None if isinstance(each, _ADDING) else _UNSET for each in self._actions}
        parsed, stray = self.parse_known_args(words, Namespace(**blank))
        if stray:
            advice = hints.stray_word_advice(stray[0], known, self.data_flags, self.modes)
            self.error(f"{stray[0]} is no flag, nor the value of one; {advice}")
        found = vars(parsed)
        return {name: found[name] for name in found if found[name] is not blank.get(name, _UNSET)}

    def _from_file(self, path: str) -> dict[str, Any]:
        entries = self.read_config(path)
        try:
            words, values = config.translate(entries, self._option_string_actions)
            return {**values, **self._explicit(words)}
        except UserError as error:
            raise UserError(f"{path}: {error}") from error

    def _apply_aliases(
        self, args: Namespace, given: dict[str, Any], typed: dict[str, Any]
    ) -> set[str]:
        """Replace the published spellings in `args` by our flags, and return those flags."""
        targets = set()
        for name, (target, convert) in self._aliases.items():
            is_overridden = target in typed and name not in typed
            if given.get(name) is not None and not is_overridden:
                setattr(args, target, convert(given[name], args))
                targets.add(target)
        for name in [*self._aliases, *self._ignored]:
            delattr(args, name)
        return targets

    def _idle_notes(self, given: dict[str, Any], typed: dict[str, Any], mode: str) -> list[str]:
        notes = []
        for name in given:
            if name in self._ignored:
                notes.append(f"--{name} has no effect: {self._ignored[name]}")
            elif name in typed and mode not in self._used_in.get(name, self.modes):
                notes.append(f"--{name} has no effect with --mode {mode}")
        return notes

    def _stored_by_resumed_run(self, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("checkpoint"):
            raise UserError("--checkpoint needs a --mode, such as eval. To train on: --resume")
        source = resume._source(given.get("resume"), given.get("out_dir"))
        return self._stored(source, ("fixed", "free", "machine")) if source else {}

    def _stored(self, source: str | Path, kinds: Sequence[_Kind]) -> dict[str, Any]:
        """The flags of these kinds that a checkpoint holds. A published file holds none."""
        saved = checkpoint.load(checkpoint.find(source), verify=False)
        if "format" not in saved or "args" not in saved:
            return {}
        method = saved["args"]["method"]
        if method != self.method:
            raise UserError(
                f"{source} holds a {method} model, and this script is for {self.method}. "
                "Use the script that trained it."
            )
        names = {each.dest for each in self._actions}
        names = {"preset", *(name for name in names if self._kinds.get(name, "fixed") in kinds)}
        stored = {name: value for name, value in saved["args"].items() if name in names}
        paths = [each.dest for each in self._actions if each.type is Path]  # stored as text
        return stored | {name: Path(stored[name]) for name in paths if stored.get(name)}
