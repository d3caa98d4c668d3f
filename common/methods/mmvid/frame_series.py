"""Which images in a folder are its video's frames, and which are flow, depth, masks or a cover."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

_NUMBER = re.compile(r"[0-9]+")
_CAMERA = re.compile(r"(?:cam|camera|view)[_-]?[0-9]+")
_WORD = re.compile(r"[a-z]+")
_PLAIN_WORD = re.compile(r"rgb|colou?r|img|image|frame|left|jpe?g")
_DERIVED_WORD = re.compile(
    r"((opt|optical)?flow[xyuv]?|flo|depth|disp|disparity|normal|alpha|matte|mask|label|gt"
    r"|seg|segmentation|thumb|thumbnail|cover|poster|preview)(map)?s?"
)
_MOST_SERIES = 16  # names with more patterns than this, such as hashes, follow no pattern


def one_series(images: Sequence[Path], pattern: str | None = None) -> list[Path]:
    """The frames among one folder's images: those that match `pattern`, or else the main series.

    A series is the names that differ only in their numbers. Another one is kept too if it goes on
    with other frame numbers, as when 1.png is followed by 2.jpg.
    """
    if pattern:
        return [image for image in images if fnmatchcase(image.name, pattern)]
    series = defaultdict(list)
    for image in images:
        series[_series_name(image)].append(image)
    if not 1 < len(series) <= _MOST_SERIES:
        return list(images)

    main = min(series, key=lambda name: _rank(name, len(series[name])))
    main_numbers = _frame_numbers(series[main])
    left_out = set()
    for name, members in series.items():
        numbers = _frame_numbers(members)
        is_derived = _derived_words(name) > _derived_words(main)
        is_separate = name != main and (not numbers or bool(numbers & main_numbers))
        if is_derived or (is_separate and len(series[main]) > 1):
            left_out.update(members)
    return [image for image in images if image not in left_out]


def _series_name(image: Path) -> str:
    """The name with # for each number, as in flow_x_#.png. A camera's number is part of it."""
    name = image.name.casefold()
    without_camera = _CAMERA.sub("", name)
    cameras = _CAMERA.findall(name) if _NUMBER.search(without_camera) else []
    return " ".join([_NUMBER.sub("#", name), *cameras])


def _derived_words(name: str) -> int:
    return sum(bool(_DERIVED_WORD.fullmatch(word)) for word in _WORD.findall(name))


def _rank(name: str, size: int) -> tuple[bool, int, int, int]:
    """Lowest for the main series: several images, not derived, the most, the plainest name."""
    other_words = sum(not _PLAIN_WORD.fullmatch(word) for word in _WORD.findall(name))
    return size == 1, _derived_words(name), -size, other_words


def _frame_numbers(images: Sequence[Path]) -> set[int]:
    """The values of the number in these names that varies most. Of equals, it is the longest."""
    numbers = [_NUMBER.findall(image.stem) for image in images]
    places = zip(*numbers, strict=True)
    counter = max(places, key=lambda place: (len(set(place)), len(place[0])), default=())
    return set(map(int, counter))
