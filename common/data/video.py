"""Video files through PyAV. Frames are chosen by timestamp, in seconds on the file's own clock, so
they stay aligned with the sound in any container, at any start time and frame rate. A plain
decode from the start defines them, and a short cut is taken only where it gives the same ones."""

import heapq
import math
import re
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from common import log
from common.data import images
from common.data.files import write_atomically
from common.errors import Unreadable

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts"}
VIDEO_SUFFIXES |= {".m2ts", ".ogv", ".ogg", ".flv", ".wmv", ".3gp", ".gif"}
FRAME_PIXELS, FRAME_RATIO = 140_000_000, 100  # at most: 16K video, and the ratio of its sides
_TEXT = re.compile(rb"\xff\xfe.\0|(?!YUV4MPEG)[^\0-\x08\x0e-\x1a]+\Z")
# Before version 19, PyAV fails on a title that is not UTF-8, unless it is told otherwise.
_ANY_METADATA: Any = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
SLACK = 1e-3  # seconds; Matroska rounds its timestamps to this
_REORDER = 16  # the most frames by which a codec may store a frame early
_FILLER = 19  # bytes; an MPEG-4 packet up to this size may hold no picture
_MPEG4_PICTURE = b"\0\0\1\xb6"  # its start code
# After a seek, these containers give a packet the time that it has when read from the start.
_SEEKABLE = ("mov", "matroska", "avi", "flv", "mpegts")
_SKIPPING = ("matroska", "avi", "flv", "aac")  # their demuxers drop bytes that form no packet
# Codecs with one frame in each packet, and all codecs that keep nothing from before a keyframe.
_ONE_TO_ONE = {"h264", "hevc", "vp9", "av1", "mpeg1video", "mpeg2video", "mpeg4", "mjpeg"}
_ONE_TO_ONE |= {"prores", "ffv1"}
_RESTARTING = _ONE_TO_ONE | {"vp8", "theora", "h263", "flv1", "msmpeg4v3", "wmv2", "huffyuv"}
_BT2020, _PQ, _HLG = 9, 16, 18  # the numbers that H.273 gives these primaries and curves
_TO_BT709 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]


class Timeline(NamedTuple):
    frame_times: np.ndarray  # when each frame appears, ascending
    video_end: float  # when the last one goes
    sound: tuple[float, float] | None  # start and end


def read_timeline(path: str | Path) -> Timeline:
    """Measured from the packets, or by decoding irregular ones: headers misstate these numbers."""
    with open_video(path) as container:
        video = _video_stream(container, path)
        audio = container.streams.best("audio")
        spans: dict[int, list[tuple[float, float]]] = {s.index: [] for s in container.streams}
        sizes, keyframes = [], []
        for packet, start, end in timed_packets(container):
            if packet.stream is video:
                sizes.append(packet.size)
                keyframes += [start] if packet.is_keyframe else []
            if not packet.is_discard:
                spans[packet.stream.index].append((start, end))
                ends_damaged = packet.is_corrupt
        if not spans[video.index]:
            raise Unreadable(path, "it has no frames with timestamps")
        if container.format.name.startswith(("mov", "matroska")):  # these state their length
            claimed = (container.duration or 0) / av.time_base
            last = max(end for stream in spans.values() for _, end in stream)
            if ends_damaged or last < 0.9 * claimed - 0.5:
                raise Unreadable(path, f"it is cut off at {last:.1f} s of {claimed:.1f} s")
        frames = np.array(spans[video.index])
        heard = spans[audio.index] if audio and audio.codec_context else []
        sound = (float(np.min(heard)), float(np.max(heard))) if heard else None
        times = np.sort(frames[:, 0])
        begins_whole = keyframes and keyframes[0] <= times[0]
        needs_decoding = not (begins_whole and is_regular(video, list(frames[:, 0]), min(sizes)))
    if needs_decoding:
        # Damage is reported for the clips that it touches, and the rest of the file stays in use.
        with open_video(path) as container, suppress(av.InvalidDataError):
            video = _video_stream(container, path)
            decoded = decode(video, demux(container, video), strict=True)
            times = np.array([time for time, _ in decoded])
    if not len(times):
        raise Unreadable(path, "none of its frames can be decoded")
    if not (np.diff(times) > 0).all():
        raise Unreadable(path, "its clock runs backwards, as in joined files; encode it anew")
    return Timeline(times, float(frames.max()), sound)


def timed_packets(container: Any) -> Iterator[tuple[Any, float, float]]:
    """All packets, each with its start and end. Some demuxers pass over damage in silence, but
    what they find then fills neither the length that the file states, nor its bytes."""
    filled: dict[int, float] = defaultdict(float)  # seconds, by stream
    size = 8192  # allowing for a header, and below for that of each packet
    for packet in demux(container, *container.streams):
        start, length = seconds(packet), float((packet.duration or 0) * packet.time_base)
        filled[packet.stream.index] += length
        size += packet.size + 32
        yield packet, start, start + length
    left, stated = max(filled.values(), default=0), (container.duration or 0) / av.time_base
    lacks_bytes = container.format.name.startswith(_SKIPPING) and size < 0.9 * container.size
    is_exact = container.format.name == "flac"  # its stated length is no estimate
    if left < stated / 2 and (lacks_bytes or is_exact):
        raise Unreadable(container.name, f"it is damaged: {left:.1f} s of {stated:.1f} s are left")


def frame_times(path: str | Path) -> np.ndarray:
    return read_timeline(path).frame_times


def on_screen(shown: np.ndarray, times: Sequence[float] | np.ndarray) -> np.ndarray:
    """For each time, the index of the last frame `shown` by then, or else of the first frame."""
    near = (np.searchsorted(shown, np.asarray(times) + SLACK, side="right") - 1).clip(0)
    return np.where(np.isin(times, shown), np.searchsorted(shown, times), near)


def read_frames(
    path: str | Path, times: Sequence[float] | np.ndarray, short_side: int | None = None
) -> np.ndarray:
    """The pictures on screen at these times, upright: uint8 RGB [len(times), H, W, 3]."""
    times = np.asarray(times, float)
    with open_video(path) as container:
        stream = _video_stream(container, path)
        unit = stream.time_base
        for packets in from_keyframes(container, stream, times.min(), times.max() + SLACK):
            stamps = [seconds(packet, unit) for packet in packets]
            shown = np.sort(np.compress([not packet.is_discard for packet in packets], stamps))
            chosen = times
            wanted = set()  # stays empty unless the packets tell which frames may be skipped
            if len(shown) and is_regular(stream, stamps, min(packet.size for packet in packets)):
                chosen = shown[on_screen(shown, times)]
                wanted = {stamps[0], *chosen.tolist()}

            # The decoder must confirm the keyframe, unless an edit list hides it.
            frames = decode(stream, packets, wanted)
            head = list(islice(frames, 1 if wanted else 2))  # (time, frame)
            is_confirmed = head and head[0][1].key_frame and head[0][1].pts == packets[0].pts
            is_edited_out = wanted and packets[0].is_discard
            # In an open GOP, the frames before the keyframe are lost, and it takes their time.
            if not wanted and [time for time, _ in head] != list(shown[:2]):
                head = head[1:]
            starts_in_time = head and head[0][0] <= chosen.min() + 1e-6
            if (is_confirmed or is_edited_out) and starts_in_time:
                return _pictures(stream, chain(head, frames), chosen, short_side)

    with open_video(path) as container:  # no keyframe served, so decode from the start
        stream = _video_stream(container, path)
        return _pictures(stream, decode(stream, demux(container, stream)), times, short_side)


def thumbnail(path: str | Path) -> np.ndarray:
    """[8, 8, 3] of the first frame, to tell whether two videos look alike."""
    return images.thumbnail(read_frames(path, [0], short_side=32)[0])


@contextmanager
def open_video(path: str | Path) -> Iterator[Any]:
    """A PyAV container. Whatever goes wrong with it raises `Unreadable`."""
    try:
        with open(path, "rb") as file:
            if _TEXT.match(file.read(512)):  # FFmpeg would draw it, or open the files that it lists
                raise Unreadable(path, "it is a text file, not a video")
        # An absolute path is never taken for a URL, whatever colons the name has.
        with av.open(str(Path(path).absolute()), **_ANY_METADATA) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(path, error.strerror or error) from error


def _video_stream(container: Any, path: str | Path) -> Any:
    is_photo = container.metadata.get("major_brand") in ("avif", "heic", "heix", "mif1")
    if is_photo or re.fullmatch("image2|.*_pipe|tty|x?bin|adf|idf", container.format.name):
        raise Unreadable(path, "it is a still image, not a video")
    for stream in container.streams.video:
        is_cover_art = stream.disposition & av.stream.Disposition.attached_pic
        if stream.codec_context is not None and not is_cover_art:
            short, long = sorted(_size(stream.codec_context, stream.sample_aspect_ratio, None))
            if short * long > FRAME_PIXELS or long > FRAME_RATIO * short > 0:
                limits = f"{FRAME_PIXELS:,} pixels, and {FRAME_RATIO} to 1"
                raise Unreadable(path, f"its frames are {long} x {short}; the limits are {limits}")
            stream.codec_context.thread_count = 1  # the loader's workers are the parallelism
            return stream
    raise Unreadable(path, "it has no video stream that can be decoded")


def _pictures(stream: Any, frames: Any, times: np.ndarray, side: int | None) -> np.ndarray:
    """For each time, the one of the timed `frames` that is on screen."""
    scaler = VideoReformatter()
    pending = sorted(set(times.tolist()), reverse=True)
    pictures = {}
    held: Any = None
    size = matrix = None
    for time, frame in chain(frames, [(np.inf, None)]):
        held = held or frame
        if held is None:
            raise Unreadable(stream.container.name, "none of its frames can be decoded")
        while pending and (pending[-1] == time or pending[-1] + SLACK < time):
            source: Any = frame if pending[-1] == time else held
            if size is None:
                size = _size(source, stream.sample_aspect_ratio, side)
                matrix = source.side_data.get("DISPLAYMATRIX")
            pictures[pending.pop()] = _upright(_rgb(source, size, scaler), matrix)
        if not pending:
            break
        held = frame
    return np.stack([pictures[time] for time in times.tolist()])


def _rgb(frame: Any, size: tuple[int, int], scaler: VideoReformatter) -> np.ndarray:
    """uint8 [H, W, 3]. HDR follows BT.2100, and its white of 203 nits becomes 255. FFmpeg's own
    conversion needs seconds to set up for each size, and shifts strong colours."""
    scale = partial(scaler.reformat, frame, *size, interpolation="BILINEAR", threads=1)
    if frame.color_trc not in (_PQ, _HLG) and frame.color_primaries != _BT2020:
        return scale("rgb24").to_ndarray()
    signal = scale("rgb48le").to_ndarray() / np.float32(255 * 256)  # FFmpeg's white in 16 bits
    if frame.color_trc == _PQ:
        root = signal ** (1 / 78.84375)
        light = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** 6.2774 * 10000 / 203
    elif frame.color_trc == _HLG:  # on a screen of 1,000 nits
        upper = (np.exp((signal - 0.559911) / 0.178833) + 0.284669) / 12
        scene = np.where(signal < 0.5, signal**2 / 3, upper)
        light = scene * (scene @ [0.2627, 0.678, 0.0593])[..., None] ** 0.2 * 1000 / 203
    else:
        light = signal**2.4
    if frame.color_primaries == _BT2020:
        light = light @ np.transpose(_TO_BT709)
    return (255 * light.clip(0, 1) ** (1 / 2.4)).round().astype(np.uint8)


def _size(frame: Any, pixel_aspect: Fraction | None, short_side: int | None) -> tuple[int, int]:
    """Width and height with square pixels, before any rotation."""
    width, height = frame.width * float(pixel_aspect or 1), frame.height
    scale = short_side / min(width, height) if short_side else 1
    return round(width * scale), round(height * scale)


def _upright(pixels: np.ndarray, matrix: Any) -> np.ndarray:
    """A display matrix turns or mirrors a picture: (x, y) is shown at (ax + cy, bx + dy)."""
    if matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def seconds(item: Any, time_base: Fraction | None = None) -> float:
    """The time of a packet or a frame. Asking each one for its `time_base` is slow."""
    unit = item.time_base if time_base is None else time_base
    return math.nan if item.pts is None else item.pts * unit.numerator / unit.denominator


def demux(container: Any, *streams: Any) -> Iterator[Any]:
    """The packets that hold something. Those of a video each get a time of their own."""
    is_avi = container.format.name == "avi"
    taken: deque[tuple[int, int]] = deque(maxlen=2 * _REORDER)
    following: dict[int, int] = {}
    # After the last packet, PyAV trips over any stream that first appeared in mid-file.
    with suppress(IndexError):
        for packet in container.demux(*streams):
            if packet.size and packet.stream.type == "video":
                index = packet.stream.index
                stamp = packet.dts if is_avi else packet.pts  # AVI only numbers its packets
                stamp = following.get(index) if stamp is None else stamp
                if stamp is None:
                    continue
                while (index, stamp) in taken:
                    stamp += 1
                taken.append((index, stamp))
                following[index] = stamp + (packet.duration or 1)
                packet.pts = stamp
            if packet.size and packet.pts is not None:
                yield packet


def is_regular(stream: Any, stamps: list[float], smallest: int) -> bool:
    """Whether packets with these times, and this least size, each hold the frame of that time."""
    decoder, container = stream.codec_context, stream.container.format.name
    codec = decoder.codec.canonical_name
    moves = np.abs(np.argsort(stamps) - np.arange(len(stamps))).max()
    if codec not in _ONE_TO_ONE or not container.startswith(_SEEKABLE) or moves > _REORDER:
        return False
    has_fillers = codec == "mpeg4" and smallest <= _FILLER
    has_fields = codec == "h264" and container == "mpegts"  # a packet may hold half a frame
    lacks_order = decoder.has_b_frames and not moves  # as in AVI, and in what is copied from it
    return not (has_fillers or has_fields or lacks_order)


def decode(
    stream: Any, packets: Iterable[Any], wanted: Container[float] = (), strict: bool = False
) -> Iterator[tuple[float, Any]]:
    """Frames in the order shown, with their times. Only regular packets may name the `wanted`.

    A decoder knows the order even where the timestamps do not, so the times are sorted to fit it.
    """
    decoder, unit = stream.codec_context, stream.time_base
    may_skip = wanted and decoder.name == "h264"  # others refer to their "non-reference" frames
    waiting: deque[Any] = deque()
    stamps: list[float] = []
    fed: deque[float] = deque()
    has_begun = is_reordered = False
    lost = []
    for count, packet in enumerate(chain(packets, [None]), 1):
        fed.append(seconds(packet, unit) if packet else math.nan)
        is_spare = may_skip and fed[-1] not in wanted
        decoder.skip_frame = "NONREF" if is_spare else "DEFAULT"
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            frames = []  # no loss if it is a filler, or precedes a cut's first keyframe
            if has_begun and packet and packet.size > _FILLER:
                if strict or (packet.is_keyframe and not decoder.codec.intra_only):
                    raise
                lost.append(packet)
                check_losses(lost, count)
        for frame in frames:
            has_begun = True
            time = seconds(frame, unit)
            is_reordered = is_reordered or not fed or time != fed.popleft()
            waiting.append(frame)
            heapq.heappush(stamps, time)
        ahead = _REORDER if packet and is_reordered and not wanted else 0
        while len(waiting) > ahead:
            yield heapq.heappop(stamps), waiting.popleft()


def check_losses(lost: list[Any], packets: int) -> None:
    """A stretch may lose one of its packets, or up to a quarter, unless they are half the file."""
    container, size = lost[0].stream.container, sum(packet.size for packet in lost)
    if len(lost) > max(1, packets / 4) or size > container.size / 2:
        share = f"{len(lost)} of {packets} packets, with {size:,} bytes,"
        raise Unreadable(container.name, f"it is damaged: {share} cannot be decoded")
    log.warn_once("packets", f"packets that do not decode are skipped, first in {container.name}")


def from_keyframes(container: Any, stream: Any, start: float, end: float) -> Iterator[list[Any]]:
    """Lists of packets until safely after `end`, from ever earlier supposed keyframes."""
    codec = stream.codec_context.codec.canonical_name
    if codec not in _RESTARTING:
        return
    beginning = float((stream.start_time or 0) * stream.time_base)
    start = max(start, beginning) + 1e-6
    last = max(start, end) / float(stream.time_base)
    can_seek = container.format.name.startswith(_SEEKABLE)
    for back in (0, 1, 4, 16, 64):  # a seek can land late, or on a false keyframe
        if can_seek:
            with suppress(av.error.PermissionError):  # FFmpeg's word for "nothing is that early"
                container.seek(math.floor((start - back) / stream.time_base), stream=stream)
        groups: deque[list[Any]] = deque(maxlen=3)
        beyond = 0
        for packet in demux(container, stream):
            if packet.is_keyframe and seconds(packet) <= start:
                groups.append([])
            if groups:
                groups[-1].append(packet)
            beyond += packet.pts > last
            if beyond > _REORDER:
                break
        packets: list[Any] = []
        for group in reversed(groups):
            packets = group + packets
            # DivX packs in a B-frame, and a decoder that must drop it gets out of step.
            if codec != "mpeg4" or bytes(packets[0]).count(_MPEG4_PICTURE) == 1:
                stream.codec_context.flush_buffers()
                yield packets
        if not can_seek or start - back < beginning:
            return


def write_video(
    path: str | Path,
    frames: Iterable[np.ndarray],
    fps: float,
    sound: np.ndarray | None = None,
    rate: int = 16000,
    crf: int = 18,  # lower is better and larger
    sound_codec: str = "aac",
) -> None:
    """An H.264 MP4 of uint8 RGB [H, W, 3] frames and of mono sound in [-1, 1]."""
    with write_atomically(path) as temporary, av.open(str(temporary), "w", "mp4") as container:
        options = {"crf": str(crf), "preset": "fast", "threads": "1"}
        options["x264-params"] = "cpu-independent=1"  # or AVX-512 gives other bytes every time
        frame_rate = Fraction(fps).limit_denominator(1001)
        video = container.add_stream("libx264", frame_rate, options)
        if sound is not None:
            audio: Any = container.add_stream(sound_codec, rate, layout="mono")
        for number, pixels in enumerate(frames):
            if number == 0:
                video.height, video.width = pixels.shape[:2]
                video.pix_fmt = "yuv444p" if video.height % 2 or video.width % 2 else "yuv420p"
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            picture.pts, picture.time_base = number, 1 / frame_rate
            container.mux(video.encode(picture))
        container.mux(video.encode())
        if sound is not None:
            block = av.AudioFrame.from_ndarray(np.array([sound], np.float32), "fltp", "mono")
            block.sample_rate, block.pts = rate, 0
            container.mux(audio.encode(block) + audio.encode())
