"""The file of tags beside an image: finding and reading it."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from common.data.tags.tag_cells import Layout, Options, TagCells, clean_tags
from common.errors import UserError

_YOLO_LINE = re.compile(r"\d+(\.0*)?([ \t]+-?[\d.]+(e-?\d+)?){4,}\s*")  # a class, then a shape


def find_sidecar(image: Path, suffix: str) -> Path:
    """a.txt for a.png, unless only a.TXT or a.png.txt exists."""
    names = [image.stem + suffix, image.stem + suffix.upper(), image.name + suffix]
    paths = [image.with_name(name) for name in names]
    return next((path for path in paths if path.is_file()), paths[0])


def are_yolo(texts: Sequence[str]) -> bool:
    lines = (line for text in texts for line in text.split("\n") if line)
    return any("." in text for text in texts) and all(map(_YOLO_LINE.fullmatch, lines))


def sidecar_tags(
    source: str, sidecars: Sequence[str], texts: Sequence[str], options: Options
) -> Sequence[Sequence[str | int]]:
    """The tags in each of the sidecars' `texts`, which all have one form."""
    if are_yolo(texts):
        return [re.findall(r"^\d+", text, re.MULTILINE) for text in texts]
    if all(sidecar.lower().endswith(".xml") for sidecar in sidecars):
        return [_voc_objects(*pair) for pair in zip(sidecars, texts, strict=True)]
    cells = TagCells(source, sidecars.__getitem__, options)
    return cells.finish(cells.read(texts, Layout.SIDECARS))


def _voc_objects(sidecar: str, text: str) -> list[str]:
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise UserError(f"{sidecar} is not valid XML ({error})") from error
    if root.tag != "annotation":
        raise UserError(f"{sidecar} is not Pascal VOC's XML, which starts with <annotation>")
    return clean_tags([name.text or "" for name in root.findall("object/name")])
