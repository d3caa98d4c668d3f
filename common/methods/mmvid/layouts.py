"""Finding videos on disk, each with its captions and control images."""

import os
from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from common import log
from common.data import fingerprints
from common.data.files import list_files
from common.data.parallel import each_file
from common.data.tables import read_lines
from common.data.video import VIDEO_SUFFIXES
from common.data.video_index import index_videos
from common.errors import UserError, refuse_if, some
from common.loader import check_bad_share
from common.methods.mmvid.caption_files import (
    NO_CAPTION,
    Placement,
    match_captions,
    read_sidecars,
    warn_if_implausible,
)
from common.methods.mmvid.controls import MAIN, Control
from common.methods.mmvid.footage import FRAME_SUFFIXES, one_series
from common.report import show_reading


@dataclass
class Video:
    key: str  # its path below the folder of videos, without a suffix
    path: Path
    length: int  # in frames
    captions: list[str] = field(default_factory=list)
    controls: dict[str, "Video"] = field(default_factory=dict)
    listing: str = ""  # of a folder: the names of its frames, joined by "/"
    placement: Placement | None = None  # if a table lists it
    hash: int = 0  # of all its bytes

    def files(self) -> list[str]:
        if not self.listing:
            return [str(self.path)]
        return [f"{self.path}/{name}" for name in self.listing.split("/")]


def read_videos(
    args: Namespace,
    root: Path,
    table: str | None,
    flag: str,
    need_captions: bool,
    keys_file: str | None = None,
) -> list[Video]:
    """The usable videos. The others are named, and the faulty ones held to --max_bad_share."""
    refuse_if(table and not os.path.isfile(table), f"{table}: no such table of captions")
    top = root / "video" if (root / "video").is_dir() else root
    folders = sorted({Control(source).folder for source in args.controls} - {MAIN})
    videos = _scan(top, flag, args)
    videos = [v for v in videos if not any(v.path.is_relative_to(root / f) for f in folders)]
    if keys_file:
        wanted = set(read_lines(keys_file))
        videos = [video for video in videos if video.key in wanted]

    if table:
        paths = [video.path for video in videos]
        reading = match_captions(table, paths, [top, root], args.path_column, args.caption_column)
    else:
        reading = read_sidecars(each_file(lambda video: _sidecar(video, root, top), videos))
    captions, blanks, missing, placements = reading
    if keys_file:  # a table may have rows for other videos too
        missing = sorted(wanted - {video.key for video in videos})
    if missing:
        problem = f"{len(missing)} names in {keys_file or table} are no video in {top}"
        is_unmatched = table and not placements
        hint = ". If another column names them, give --path_column." if is_unmatched else ""
        log.warn(f"{problem}: {some(missing)}{hint}")
    uncaptioned = args.video_only or not (need_captions or table or any(captions))
    for number, (video, lines) in enumerate(zip(videos, captions, strict=True)):
        is_listed = lines or not table  # a table also selects the videos
        video.captions = [NO_CAPTION] if uncaptioned and is_listed else lines
        video.placement = placements.get(number)
    _show_captions(videos, top, table, blanks, uncaptioned)

    for name in folders:
        found = {item.key: item for item in _scan(root / name, "--controls", args, stills=True)}
        for video in videos:
            if video.key in found:
                video.controls[name] = found[video.key]

    needed = (args.frame_num - 1) * args.frame_step + 1
    usable, left_out, bad = [], defaultdict(list), list(missing)
    for video in videos:
        if table and not video.placement:
            left_out[f"are not in {table}"].append(video.key)
        elif not video.captions:
            where = table or "txt/KEY.txt, KEY.txt beside the video, or --captions FILE"
            left_out[f"have no caption (in {where})"].append(video.key)
            bad.append(video.key)
        elif video.length < needed:
            causes = "--frame_num, --frame_step" if video.length else "--frame_pattern"
            left_out[f"have under {needed} frames ({causes})"].append(video.key)
        elif lacking := [name for name in folders if name not in video.controls]:
            left_out[f"have no control in {root / lacking[0]}"].append(video.key)
            bad.append(video.key)
        else:
            usable.append(video)
    reasons = [f"{len(keys)} {why}: {some(keys, 20)}" for why, keys in left_out.items()]
    if not usable:
        raise UserError("; ".join([f"{flag}: no video in {top} can be used", *reasons]))
    for reason in reasons:
        log.warn(f"of {len(videos)} videos in {top}, {reason}")
    asked_for = len(missing) + len(placements if table else videos)
    check_bad_share(bad, asked_for, "are missing, or lack their caption or control", args)
    _add_hashes([each for video in usable for each in (video, *video.controls.values())])
    return usable


def _add_hashes(videos: list[Video]) -> None:
    files = [video.files() for video in videos]
    hashes = fingerprints.hashes(file for of_video in files for file in of_video)
    starts = np.cumsum([len(of_video) for of_video in files])[:-1]
    for video, own in zip(videos, np.split(hashes, starts), strict=True):
        video.hash = int(fingerprints.digest([own]), 16)


def _show_captions(
    videos: list[Video], top: Path, table: str | None, blanks: int, uncaptioned: bool
) -> None:
    captioned = [video for video in videos if video.captions]
    lines = [f"{video.path}: {some(map(repr, video.captions), 3)}" for video in captioned[:3]]
    if uncaptioned:
        show_reading(f"Videos in {top}, without captions", lines)
        return
    source = table or f"the text files of {top}"
    title = f"Captions of {top}, from {table or 'text files'}"
    show_reading(title, [*lines, f"blank {'cells' if table else 'lines'}: {blanks}"])
    remedy = "Choose a column with --caption_column" if table else "Give a table with --captions"
    remedy += ", or give --video_only if there are no captions."
    warn_if_implausible([video.captions for video in captioned], source, remedy)


def _scan(top: Path, flag: str, args: Namespace, stills: bool = False) -> list[Video]:
    """Video files, and folders of frames. With `stills`, every image also counts on its own."""
    refuse_if(top.is_file(), f"{flag}: {top} is a file, not a folder")
    files = list_files(top, VIDEO_SUFFIXES | FRAME_SUFFIXES, flag)
    images = [file for file in files if file.suffix.lower() in FRAME_SUFFIXES]
    clips = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    with_videos = {clip.parent for clip in clips}
    singles = [(image, 1) for image in images if stills]
    if with_videos:
        index = index_videos(clips, args, need_sound=False)
        singles += zip(index.paths, index.records["frames"].tolist(), strict=True)
    if not (stills or with_videos) and {image.parent for image in images} == {top}:
        raise UserError(f"{flag}: {top} holds images, not videos. Give each clip a subfolder.")
    pattern = None if stills else args.frame_pattern
    frames = [image for image in images if image.parent not in with_videos]  # not thumbnails
    if pattern and not frames and "frame_pattern" in args.given:
        log.warn(f"--frame_pattern has no effect on {top}, which holds no folder of frames")
    found = [Video(p.relative_to(top).with_suffix("").as_posix(), p, n) for p, n in singles]
    for folder, files in _frames_by_folder(frames, top, pattern, stills).items():
        listing = "/".join(file.name for file in files)
        found.append(Video(folder.relative_to(top).as_posix(), folder, len(files), listing=listing))
    return found


def _frames_by_folder(
    images: list[Path], top: Path, pattern: str | None, are_controls: bool
) -> dict[Path, list[Path]]:
    """One warning covers all folders that hold other images too."""
    folders = defaultdict(list)
    for image in images:
        folders[image.parent].append(image)
    frames = {folder: one_series(files, pattern) for folder, files in folders.items()}
    if pattern and folders and not any(frames.values()):
        raise UserError(f"--frame_pattern: no folder of frames in {top} has a file like {pattern}")
    mixed = [folder for folder in folders if frames[folder] != folders[folder]]
    if are_controls and top in mixed:
        mixed.remove(top)  # there each image is the control of another video
    if mixed and not pattern:
        kept = frames[mixed[0]]
        others = sorted(file.name for file in set(folders[mixed[0]]) - set(kept))
        remedy = "Move the others away" if are_controls else "Give --frame_pattern"
        log.warn(
            f"{len(mixed)} folders in {top} mix several series of images. In {mixed[0]}, the "
            f"{len(kept)} frames are {kept[0].name} to {kept[-1].name}, without {some(others, 2)}. "
            f"{remedy} to choose another series."
        )
    return frames


def _sidecar(video: Video, root: Path, top: Path) -> Path | None:
    stems = root / "txt" / video.key, top / video.key, video.path
    files = (Path(f"{stem}.txt") for stem in stems)
    return next((file for file in files if file.is_file()), None)
