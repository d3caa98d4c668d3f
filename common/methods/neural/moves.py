"""What a run must carry over when its data moves: the names that it once took from paths."""

from argparse import Namespace
from pathlib import Path

from common.data.fingerprints import digest
from common.errors import refuse_if, some
from common.methods.neural.layouts import Recording

BLANK_KEYS = "the list of stimuli without content"  # its name in a run's description of its data
_FOLDER_FLAGS = ("images", "val_images", "algonauts")


def keep_subject_names(recordings: list[Recording], args: Namespace) -> None:
    """A run's subjects keep their names, whatever their folders are called now.

    `Run` compares each subject's responses under that name.
    """
    is_whole_folder = args.algonauts and args.are_own and "subject_id" not in args.given
    if args.mode == "eval" and not is_whole_folder:
        return
    names = list(args.saved.get("about", {}).get("subjects", []))
    if len(names) != len(recordings):
        refuse_if(
            bool(names) and args.mode != "eval",
            f"the data has changed since {args.resume_from}: its subjects were {some(names, 8)}, "
            f"and now there are {len(recordings)}. Restore it, or use another --out_dir.",
        )
        return
    for recording, name in zip(recordings, names, strict=True):
        recording.name = name


def keep_blank_keys(names: list[str], keys: list[str], args: Namespace) -> dict[str, str]:
    """A file without bytes is keyed by its path, and keys decide which stimuli are held out. So
    put back in `keys` those that the run first had. Return them, by their place in the data."""
    blank = [index for index, name in enumerate(names) if keys[index] == digest([name])]
    if not blank:
        return {}
    saved = args.saved
    known = saved.get("data", {}).get(BLANK_KEYS, {})
    kept = {}
    for index in blank:
        path = Path(names[index])
        for flag in _FOLDER_FLAGS:
            folder = getattr(args, flag)
            if folder and path.is_relative_to(folder):
                relative = path.relative_to(folder)
                old_folder = saved.get("args", {}).get(flag) or folder
                place = f"--{flag} {relative}"
                kept[place] = known.get(place, digest([old_folder / relative]))
                keys[index] = kept[place]
                break
    return kept
