"""Writing the file of tags beside an image, with no harm to others."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path

from common import log
from common.data.files import write_text
from common.data.images import IMAGE_SUFFIXES
from common.data.limits import NOTE_BYTES
from common.data.outputs import check_writable
from common.data.parallel import each_file
from common.data.signatures import file_kind
from common.data.tables import read_text
from common.data.tags.sidecars import are_yolo, find_sidecar, sidecar_tags
from common.data.tags.tag_cells import Options, clean_tags, tag_key
from common.errors import refuse_if

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x1f]")


class Sidecars:
    """Writes tags beside images. An existing sidecar is kept if `mode` is "new", gains the tags
    that it lacks if "append", and is replaced if "overwrite"."""

    def __init__(self, suffix: str, mode: str) -> None:
        self._suffix = suffix
        self._mode = mode
        self._written = 0
        self._kept = 0

    def check(self, images: Iterable[Path], in_use: Sequence[Path] = ()) -> None:
        """Refuse unless every sidecar is safe to write. `in_use` are the job's other files."""
        used = {os.path.realpath(path) for path in in_use}
        used_names = {os.path.basename(path) for path in used}
        writable_folders = set()

        def inspect(image: Path) -> tuple[Path, bool]:
            """The image's sidecar, and whether it will be written."""
            sidecar = find_sidecar(image, self._suffix)
            is_used = sidecar.name in used_names and os.path.realpath(sidecar) in used
            refuse_if(is_used, f"--sidecars: {sidecar} is in use by another flag of this command")
            if self._keeps(sidecar):
                return sidecar, False
            _check_is_text(sidecar)
            if os.path.lexists(sidecar) or sidecar.parent not in writable_folders:
                check_writable(sidecar, "--sidecars")
                writable_folders.add(sidecar.parent)
            is_linked = sidecar.exists() and sidecar.stat().st_nlink > 1
            refuse_if(is_linked, f"--sidecars: {sidecar} is a hard link, which we do not replace")
            return sidecar, True

        images = list(images)
        readers: dict[str, str] = {}  # by sidecar, an image that it would serve
        written: set[str] = set()
        for image, (sidecar, is_written) in zip(images, each_file(inspect, images), strict=True):
            if is_written:
                written.add(str(sidecar))

            # Once a.txt is written, it serves a.png too, even if that has a.png.txt.
            first_choice = image.with_name(image.stem + self._suffix)
            for name in (str(sidecar), str(first_choice)):
                other = readers.setdefault(name, image.name)
                refuse_if(
                    other != image.name and name in written,
                    f"--sidecars: {other} and {image.name} would share {name}. "
                    "Rename one of them, or use --output.",
                )
        if self._mode == "append":
            _check_are_plain_lists(sorted(written))

    def write(self, image: Path, tags: Sequence[str]) -> None:
        """Doing this twice changes nothing more, so a stopped job may repeat it."""
        sidecar = find_sidecar(image, self._suffix)
        if self._keeps(sidecar):
            self._kept += 1
            return
        old = read_text(sidecar, NOTE_BYTES) if sidecar.exists() else None
        separator = ", "
        if old and self._mode == "append":
            if "\n" in old.strip() and "," not in old:
                separator = "\n"
            present = _keys(old)
            added = [tag for tag in tags if not _keys(tag) <= present]
            tags = [text for text in [old.strip(", \n"), *added] if text]
        new = separator.join(tags) + "\n"
        if new != old:
            write_text(sidecar, new)
        self._written += 1

    def report(self) -> None:
        log.info(f"wrote {self._written} sidecars")
        if self._kept:
            advice = "To change them: --sidecars append, or overwrite"
            log.warn(f"kept {self._kept} existing sidecars. {advice}")

    def _keeps(self, sidecar: Path) -> bool:
        return self._mode == "new" and os.path.lexists(sidecar)


def _check_is_text(sidecar: Path) -> None:
    advice = "Choose another --sidecar_suffix."
    is_image = sidecar.suffix.lower() in IMAGE_SUFFIXES or sidecar.suffix.lower() == ".svg"
    refuse_if(is_image, f"--sidecars: {sidecar} is the name of an image. {advice}")
    if sidecar.is_file():
        is_binary = file_kind(sidecar) or _CONTROL_CHARACTER.search(read_text(sidecar, NOTE_BYTES))
        refuse_if(is_binary, f"--sidecars: {sidecar} is not a text file. {advice}")


def _check_are_plain_lists(paths: Sequence[str]) -> None:
    """Appending is safe only where training reads the tags between commas or line breaks."""
    sidecars = list(compress(paths, each_file(os.path.isfile, paths)))
    texts = each_file(lambda sidecar: read_text(sidecar, NOTE_BYTES).strip(), sidecars)
    rows = sidecar_tags("--sidecars append", sidecars, texts, Options())
    for sidecar, text, tags in zip(sidecars, texts, rows, strict=True):
        is_plain = {tag_key(str(tag)) for tag in tags} == _keys(text)
        is_spaced = " " in text and "_" in text and not re.search("[,\n]", text)  # sky long_hair
        refuse_if(
            not is_plain or is_spaced or are_yolo([text]),
            f"--sidecars append: {sidecar} does not list its tags between commas or on lines, so "
            "adding some would spoil it. Give another --sidecar_suffix, or use --output.",
        )


def _keys(text: str) -> set[str]:
    tags = clean_tags(re.split("[,\n\N{FULLWIDTH COMMA}]", text))
    return set(map(tag_key, tags))
