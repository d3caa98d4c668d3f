"""The command line. Each layer overrides the one before: defaults (the published recipe), preset,
what the script derives, a stored run's flags, the `--config` file, and the flags themselves."""

import argparse
import difflib
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NoReturn

from common import checkpoint, config, flags, resume
from common.errors import UserError, refuse_if, some

# What becomes of a flag:
#   model    defines the model, so a run that starts from this one inherits it; a resume keeps it
#   fixed    defines the run; a resume keeps it
#   free     is stored, and may change on a resume
#   machine  the same, but only --resume takes it from the stored run
#   action   belongs to one command, and is never stored
Kind = Literal["model", "fixed", "free", "machine", "action"]
Given = dict[str, Any]
PUBLISHED = "published spellings"  # the group that stays out of --help
_UNSET = object()
_ADDING = (argparse._AppendAction, argparse._CountAction)  # these add to the value that they find


@dataclass
class Facts:
    """What the core needs to know about the command line, as `args._flags`."""

    kinds: dict[str, Kind]  # of the flags that a run stores
    data: set[str]  # the flags that say what the data is
    paths: set[str]  # the flags whose type may make paths
    chosen: set[str]  # typed, or given in a config file with another value than the preset's
    settled: set[str]  # given, or taken from a stored run
    named: set[str]  # chosen, now or by the command that began a resumed run
    notes: list[str]  # warnings to give at start-up
    run_files: Sequence[str]
    batch_per_process: bool
    training: bool
    parallel: bool
    mixes_samples: bool = False  # as negatives and BatchNorm do, so accumulation is another recipe
    parts: int = 1  # passes for each batch, if a run goes on with a smaller --batch_size
    memory_advice: str = ""  # for work that accumulation would not make smaller
    why_this_preset: str = ""  # a line for the log
    script: str | None = None  # the file that defines `parse_args`


def derive(args: Namespace, defaults: Mapping[str, Any]) -> None:
    """Set these flags, unless the user gave them or a stored run holds them."""
    for name, value in defaults.items():
        if name not in args._flags.settled:
            setattr(args, name, value)


def note_idle(args: Namespace, names: str, reason: str) -> None:
    """Say at start-up that these flags have no effect, if the user set any. * is a wildcard."""
    notes = args._flags.notes
    for name in sorted(args._flags.chosen):
        start = f"--{name} has no effect "
        is_named = any(fnmatchcase(name, pattern) for pattern in names.split())
        if is_named and not any(note.startswith(start) for note in notes):
            notes.append(start + reason)


def _shown(default: object) -> str:
    values = default if isinstance(default, list) else [default]
    return " ".join(str(value) for value in values if value not in (None, argparse.SUPPRESS))


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that already has the shared flags.

    `method` marks checkpoints, so that another method's are refused. With none of `data_flags`
    given, `args.demo` is true. Modes outside `train_modes` read `--checkpoint`, or the first given
    of `checkpoint_flags`. A script adds to `run_files` the names or patterns that it writes into a
    run folder, so that a folder with such files of the user's is refused.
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
        demo_preset: str = "tiny",
    ) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        usage = "%(prog)s [flags]"
        super().__init__(None, usage, description, formatter_class=formatter, allow_abbrev=False)
        self.method = method
        self.presets = {"paper": {}, **presets}
        self.demo_preset = demo_preset
        self.data_flags = data_flags
        self.checkpoint_flags = checkpoint_flags
        self.batch_per_process = batch_per_process
        self.modes = modes
        self.train_modes = train_modes
        self.parallel_modes = [*train_modes, "eval", "predict"]
        self.run_files = list(resume.RUN_FILES)
        self.checkpoint_is_optional: list[str] = []  # in these modes
        self.most_needed = ""  # the dozen flags that --help shows first, between spaces
        self.notes: list[str] = []
        self._groups: dict[str, argparse._ArgumentGroup] = {}
        self._kinds: dict[str, Kind] = {}
        self._used_in: dict[str, Sequence[str]] = {}
        self._data = set(data_flags)
        self._required: list[str] = []
        self._from_file: Given = {}  # the flags that only the config file gave
        self._aliases: dict[str, tuple[str, Callable[[Any, Namespace], Any]]] = {}
        self._ignored: dict[str, str] = {}
        flags.add_shared(self, length)

    def group(
        self, title: str, kind: Kind = "model", modes: Sequence[str] | None = None
    ) -> Callable[..., None]:
        """Return `add(flag, default, help, **argparse_options)` for flags that act in `modes`,
        where "train" is any training mode. Data flags go in a group whose title starts "data"."""
        if title not in self._groups:
            self._groups[title] = self.add_argument_group(title)

        def add(flag: str, default: Any, help: str, **options: Any) -> None:
            if options.get("action") == "store_true" or options.get("type") is bool:
                options |= {"action": "store", "type": flags.boolean}  # which takes false too
            if options.get("type") is flags.boolean:
                options = {"nargs": "?", "const": True, "metavar": "BOOL", **options}
            elif "choices" not in options and "action" not in options:
                options.setdefault("metavar", "PATH" if options.get("type") is flags.path else "X")
            help = argparse.SUPPRESS if title == PUBLISHED else help
            action = self._groups[title].add_argument(flag, default=default, help=help, **options)
            self._kinds[action.dest] = kind
            self._used_in[action.dest] = modes or self.modes
            if title.startswith("data"):
                self._data.add(action.dest)

        return add

    def alias(
        self, spelling: str, flag: str, convert: Callable[[Any, Namespace], Any] | None = None
    ) -> None:
        """Accept a published spelling. `convert(value, args)` turns it into the flag's units."""
        target = self._option_string_actions[flag]
        name = spelling.lstrip("-") if convert else target.dest
        shared = {key: getattr(target, key) for key in ("type", "nargs", "const", "choices")}
        self.add_argument(spelling, dest=name, default=_UNSET, help=argparse.SUPPRESS, **shared)
        if convert:
            self._aliases[name] = (target.dest, convert)

    def ignore(self, spellings: str, reason: str) -> None:
        """Accept published flags that have no meaning here, and say so when one is used."""
        for spelling in spellings.split():
            action = self.add_argument(spelling, nargs="*", default=_UNSET, help=argparse.SUPPRESS)
            self._ignored[action.dest] = reason

    def read(
        self, argv: Sequence[str] | None = None, read_config: Callable[[str], Given] = config.read
    ) -> Given:
        """The flags that are typed or in the config file. A script may edit them for `resolve`."""
        for action in self._actions:
            if action.required:  # a config file or a stored run may supply it, so `resolve` checks
                action.required = False
                self._required.append(action.dest)
        typed = self._typed(sys.argv[1:] if argv is None else argv)
        if path := typed.get("config"):
            entries = read_config(path)
            try:
                words, values = config.as_words(entries, self._spellings())
                found = values | self._typed(words)
            except UserError as error:
                raise UserError(f"{path}: {error}") from error
            self._from_file = {name: found[name] for name in found if name not in typed}
        return self._from_file | typed

    def resolve(self, argv: Sequence[str] | Given | None = None) -> Namespace:
        """Beside the flags, the result has `method`, `demo`, `given` (the names of the flags that
        `read` found), `is_stored` (whether it has the flags of a stored run) and `needs_preset`."""
        given = dict(argv) if isinstance(argv, dict) else self.read(argv)
        mode = given.setdefault("mode", "train")
        training = mode in self.train_modes
        if training:
            stored, named_before = self._of_continued_run(given)
        else:
            stored, named_before = self._of_checkpoint(given), []

        demo = not any((stored | given).get(name) for name in self.data_flags)
        preset = given.get("preset") or stored.get("preset")
        preset = preset or (self.demo_preset if demo and training else "paper")
        recipe = self.presets.get(preset, {})  # a stored run may name one that this script lacks
        defaults = self._default_values()
        defaults |= {name.replace("-", "_"): value for name, value in recipe.items()}
        args = Namespace(**defaults | stored | given | {"preset": preset})
        self._apply_aliases(args, given)
        for name in self._required:
            refuse_if(getattr(args, name) is None, f"--{name} is needed")
        refuse_if(mode == "predict" and not args.input, "--mode predict needs --input")
        refuse_if(mode == "export" and not args.output, "--mode export needs --output")

        kinds = {name: self._kind(name) for name in defaults if self._kind(name) != "action"}
        if args.workers is None:  # not stored, so that it follows the machine
            del kinds["workers"]
        as_default = {name for name, x in self._from_file.items() if x == defaults.get(name)}
        chosen = given.keys() - as_default
        args._flags = Facts(
            kinds=kinds,
            data=self._data,
            paths={each.dest for each in self._actions if each.type not in (None, str)},
            chosen=chosen,
            settled={*given, *stored},
            named=chosen | set(named_before if given.get("resume") else []),
            notes=self.notes + self._idle_notes(given),
            run_files=self.run_files,
            batch_per_process=self.batch_per_process,
            training=training,
            parallel=mode in self.parallel_modes,
        )
        args.method, args.demo = self.method, demo
        args.given, args.is_stored = set(given), bool(stored)
        args.needs_preset = training and not (demo or stored or given.get("preset"))
        return args

    def choose_preset(self, args: Namespace, name: str, reason: str) -> None:
        """For a new run on the user's data that names none: `args.needs_preset`. Call it before
        deriving anything. The log says "--preset NAME, for REASON"."""
        args.preset, args.needs_preset = name, False
        derive(args, self.presets.get(name, {}))
        args._flags.why_this_preset = f"--preset {name}, for {reason}"

    def stored(self, source: str | Path) -> dict[str, Any]:
        """The flags in one of our runs, checkpoints or exports. A published file holds none."""
        return self._read_stored(source)[0]

    def inherit(self, args: Namespace, source: str | None, names: Sequence[str] = ()) -> None:
        """For a run that starts from `source`: derive its flags of kind "model", and `names`."""
        if source and not args.is_stored:  # once a run has begun, its source may go
            stored = self.stored(source)
            own = {name for name in stored if self._kind(name) == "model"} - self._data
            derive(args, {name: stored[name] for name in stored if name in own or name in names})

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.removeprefix('argument ')} (see --help)")

    def format_help(self) -> str:
        """The most needed flags, the method's others, then the shared ones, with their defaults."""
        first = [self._option_string_actions[flag] for flag in self.most_needed.split()]
        for group in self._action_groups:
            group._group_actions = [each for each in group._group_actions if each not in first]
        about = "In [] are the values of --preset paper and small. A small set may change them."
        self.add_argument_group("most needed", about)._group_actions = first
        places = {"most needed": 0, "what to do": 1, "machine": 4, "logging and saving": 5}
        places |= {title: 2 for title in self._groups if title.startswith("data")} | {"options": 6}
        self._action_groups.sort(key=lambda group: places.get(group.title or "", 3))  # 3: its own
        for action in self._actions:
            values = [_shown(action.default)]
            if small := _shown(self.presets.get("small", {}).get(action.dest)):
                values.append(f"small: {small}")
            if any(values) and action.help not in (None, argparse.SUPPRESS):
                action.help = f"{action.help} [{'; '.join(filter(None, values))}]"
        return super().format_help()

    def _kind(self, name: str) -> Kind:
        return self._kinds.get(name, "model")  # for a flag from `add_argument` too

    def _default_values(self) -> dict[str, Any]:
        own = [each for each in self._actions if each.default not in (_UNSET, argparse.SUPPRESS)]
        return {action.dest: action.default for action in reversed(own)}

    def _spellings(self) -> dict[str, argparse.Action]:
        """Each flag under its name with underscores, since --a-b and --a_b are one flag."""
        return {config.name_of(flag): each for flag, each in self._option_string_actions.items()}

    def _typed(self, argv: Sequence[str]) -> Given:
        """The values of the flags in `argv`, without any defaults."""
        known = self._spellings()
        words = []
        for word in argv:
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and flag not in self._option_string_actions:
                name = config.name_of(flag)
                if name not in known:
                    close = difflib.get_close_matches(name, known, n=1)
                    self.error(f"unknown flag {flag}" + (f"; try --{close[0]}" if close else ""))
                flag = known[name].option_strings[-1]
            words.append(flag + equals + value)
        blank = {each.dest: None if isinstance(each, _ADDING) else _UNSET for each in self._actions}
        parsed, stray = self.parse_known_args(words, Namespace(**blank))
        if stray:
            self.error(f"{stray[0]} follows no flag that takes it. Text with spaces needs quotes")
        return {name: x for name, x in vars(parsed).items() if x is not blank.get(name)}

    def _apply_aliases(self, args: Namespace, given: Given) -> None:
        for name, (target, convert) in self._aliases.items():
            is_overridden = name in self._from_file and target in given.keys() - self._from_file
            if given.get(name) is not None and not is_overridden:
                given[target] = convert(given[name], args)
                setattr(args, target, given[target])

    def _idle_notes(self, given: Given) -> list[str]:
        mode = given["mode"]
        now = {mode, "train"} if mode in self.train_modes else {mode}
        notes = []
        for name in given:
            if name in self._ignored:
                notes.append(f"--{name} has no effect: {self._ignored[name]}")
            elif name not in self._from_file and now.isdisjoint(self._used_in.get(name, now)):
                notes.append(f"--{name} has no effect with --mode {mode}")
        return notes

    def _of_checkpoint(self, given: Given) -> dict[str, Any]:
        paths = [given[name] for name in self.checkpoint_flags if given.get(name)]
        if not paths and given["mode"] in self.checkpoint_is_optional:
            return {}
        refuse_if(not paths, f"--mode {given['mode']} needs --checkpoint: a file or a run folder")
        given["checkpoint"] = paths[0]
        stored = self.stored(paths[0])
        return {name: x for name, x in stored.items() if self._kind(name) != "machine"}

    def _of_continued_run(self, given: Given) -> tuple[dict[str, Any], list[str]]:
        """The flags that a training command takes from its run, and those that the run named."""
        refuse_if(given.get("checkpoint"), "--checkpoint needs a --mode. To train on: --resume")
        given["resume"] = resume.named_by(given.get("resume"), given.get("out_dir"))
        folder = resume.known_folder(given.get("out_dir"))
        source = given["resume"] or (folder and checkpoint.newest(folder))
        stored, command = self._read_stored(source) if source else ({}, {})
        mode = command.get("mode", given["mode"])
        if given["resume"] and given["mode"] == "train" and mode in self.train_modes:
            given["mode"] = mode
        problem = f"{source} belongs to a run of --mode {mode}. Choose another --out_dir."
        refuse_if(mode != given["mode"] and mode in self.train_modes, problem)
        named = command.get("named", [])
        if given["resume"]:
            return stored, named
        # A repeated command must repeat its flags, or a new experiment would pass for the old one.
        kept = [name for name in stored if self._kind(name) != "machine" and name not in named]
        return {name: stored[name] for name in kept}, named

    def _read_stored(self, source: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """The stored flags, and what `resume.stored_args` says of the command that set them."""
        stored = resume.read_args(source)
        command = stored.pop("command", {})
        script = command.get("script", "another script")
        method = stored.pop("method", self.method)
        refuse_if(method != self.method, f"{source} holds a {method} model. Use {script}.")
        stored.pop("global_batch", None)
        unknown = [f"--{name}" for name in stored if name not in self._default_values()]
        problem = f"{source} was made by {script}, with flags that this script does not know"
        advice = "so it may hold another model. The run's code/ has that script."
        refuse_if(unknown, f"{problem} ({some(unknown)}), {advice}")
        paths = [each.dest for each in self._actions if each.type is Path]  # stored as text
        return stored | {name: Path(stored[name]) for name in paths if stored.get(name)}, command
