"""Video files through PyAV. Pictures and sound are chosen by timestamp, in seconds on the file's
own clock, so they stay aligned in any container, at any start time and frame rate."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from common.data.files import write_atomically
from common.data.limits import FRAME_PIXELS, FRAME_RATIO
from common.errors import Unreadable

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .ts .mts .m2ts .ogv .ogg .flv .wmv .3gp .gif".split()
)
_SLACK = 1e-3  # seconds; Matroska rounds its timestamps to this
_REORDER = 16  # the most frames by which a codec may store a frame early


@dataclass
class Timeline:
    frame_times: np.ndarray  # when each frame appears, ascending
    video_end: float  # when the last one goes
    sound: tuple[float, float] | None  # start and end


def read_timeline(path: str | Path) -> Timeline:
    """Measured from the packets, without decoding them: headers omit or misstate these numbers."""
    with _opened(path) as container:
        video = _video_stream(container, path)
        audio = container.streams.best("audio")
        spans: dict[int, list[tuple[float, float]]] = {s.index: [] for s in container.streams}
        damaged = False
        for packet in _demux(container, *container.streams):
            if not packet.is_discard:
                start = _seconds(packet)
                end = start + float((packet.duration or 0) * packet.time_base)
                spans[packet.stream.index].append((start, end))
                damaged = packet.is_corrupt
        if not spans[video.index]:
            raise Unreadable(path, "it has no frames with timestamps")
        if container.format.name.startswith(("mov", "matroska")):  # these state their length
            claimed = (container.duration or 0) / av.time_base
            last = max(end for stream in spans.values() for _, end in stream)
            if damaged or last < 0.9 * claimed - 0.5:
                raise Unreadable(path, f"it is cut off at {last:.1f} s of {claimed:.1f} s")
        frames = np.array(spans[video.index])
        has_sound = audio and audio.codec_context and spans[audio.index]
        sound = np.array(spans[audio.index]) if has_sound else None
    span = None if sound is None else (float(sound.min()), float(sound.max()))
    return Timeline(np.unique(frames[:, 0]), float(frames.max()), span)


def frame_times(path: str | Path) -> np.ndarray:
    """When each frame appears, ascending. There is one entry for each frame."""
    return read_timeline(path).frame_times


def on_screen(shown: np.ndarray, times: Sequence[float] | np.ndarray) -> np.ndarray:
    """For each time, the index of the last frame `shown` by then, or else of the first frame."""
    return (np.searchsorted(shown, np.asarray(times) + _SLACK, side="right") - 1).clip(0)


def read_frames(
    path: str | Path, times: Sequence[float] | np.ndarray, short_side: int | None = None
) -> np.ndarray:
    """The pictures on screen at these times, upright: uint8 RGB [len(times), H, W, 3]."""
    with _opened(path) as container:
        return _frames(container, path, np.asarray(times, float), short_side)


def read_sound(path: str | Path, start: float, samples: int, rate: int) -> np.ndarray:
    """Mono float32 [samples] from time `start` on, with zeros where the file has no sound."""
    with _opened(path) as container:
        return _sound(container, path, start, samples, rate)


def read_clip(
    path: str | Path, times: np.ndarray, short_side: int, start: float, samples: int, rate: int
) -> tuple[np.ndarray, np.ndarray]:
    """`read_frames` and `read_sound`, for the price of opening the file once."""
    with _opened(path) as container:
        frames = _frames(container, path, times, short_side)
        return frames, _sound(container, path, start, samples, rate)


@contextmanager
def _opened(path: str | Path) -> Iterator[Any]:
    try:
        # An absolute path is never taken for a URL, whatever colons the name has.
        with av.open(str(Path(path).absolute()), metadata_errors="replace") as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(path, error.strerror or error) from error


def _video_stream(container: Any, path: str | Path) -> Any:
    for stream in container.streams.video:
        is_cover_art = stream.disposition & av.stream.Disposition.attached_pic
        if stream.codec_context is not None and not is_cover_art:
            _check_size(path, stream.width * float(stream.sample_aspect_ratio or 1), stream.height)
            return stream
    raise Unreadable(path, "it has no video stream that can be decoded")


def _check_size(path: str | Path, width: float, height: int) -> None:
    if width * height > FRAME_PIXELS or max(width, height) > FRAME_RATIO * min(width, height) > 0:
        limits = f"{FRAME_PIXELS:,} pixels, and {FRAME_RATIO} to 1"
        raise Unreadable(path, f"its frames are {width:.0f} x {height}; the limits are {limits}")


def _seconds(item: Any) -> float:
    if item.pts is None:
        return math.nan
    unit = item.time_base
    return item.pts * unit.numerator / unit.denominator


def _is_numbered(stream: Any) -> bool:
    """AVI only numbers its frames, as stored. For H.264, FFmpeg's guess at their times is wrong."""
    codec = stream.codec_context and stream.codec_context.name
    return stream.container.format.name == "avi" and codec in ("h264", "hevc")


def _demux(container: Any, *streams: Any) -> Iterator[Any]:
    is_avi = container.format.name == "avi"
    # After the last packet, PyAV trips over any stream that first appeared in mid-file.
    with suppress(IndexError):
        for packet in container.demux(*streams):
            if is_avi and packet.stream.type == "video" and packet.stream.codec_context:
                if _is_numbered(packet.stream):
                    packet.pts = packet.dts
                elif packet.pts is not None:  # the guess is late by the decoder's delay
                    packet.pts -= packet.stream.codec_context.has_b_frames
            if packet.size and packet.pts is not None:
                yield packet


def _packets(container: Any, stream: Any, start: float, end: float) -> list[Any]:
    """The packets from a keyframe at or before `start` until safely after `end`."""
    beginning = float((stream.start_time or 0) * stream.time_base)
    is_video = stream.type == "video"
    back = 0.0  # seconds before `start` to seek to
    while True:
        from_beginning = start - back < beginning - 1
        try:
            container.seek(math.floor((start - back) / stream.time_base), stream=stream)
        except av.error.PermissionError:  # FFmpeg's word for "nothing is that early"
            container.seek(stream.start_time or 0, stream=stream, any_frame=True, backward=False)
            from_beginning = True
        packets: list[Any] = []
        beyond = 0
        for packet in _demux(container, stream):
            time = _seconds(packet)
            if packet.is_keyframe and time <= start and is_video:
                packets.clear()
            elif not packets and not from_beginning:
                if time > start:
                    break  # MPEG streams have no index, and a seek can land late
                if not packet.is_keyframe:
                    continue
            packets.append(packet)
            beyond += time > end
            if beyond > (_REORDER if is_video else 1):
                break
        if packets or from_beginning:
            return packets
        back = 2 * back + 1


def _frames(container: Any, path: str | Path, times: np.ndarray, side: int | None) -> np.ndarray:
    stream = _video_stream(container, path)
    packets = _packets(container, stream, times.min() + _SLACK, times.max() + _SLACK)
    stamps = [_seconds(packet) for packet in packets]
    shown = np.unique([t for t, p in zip(stamps, packets, strict=True) if not p.is_discard])
    if not len(shown):
        raise Unreadable(path, "it has no frames with timestamps")
    chosen = shown[on_screen(shown, times)].tolist()
    wanted = set(chosen)
    counted = iter(shown.tolist()) if _is_numbered(stream) else None

    scaler = VideoReformatter()
    decoder = stream.codec_context
    decoder.thread_count = 1  # the loader's workers are the parallelism
    pictures: dict[float, np.ndarray] = {}
    size = None
    for packet, stamp in [*zip(packets, stamps, strict=True), (None, math.nan)]:
        if packet is not None and counted is None:
            # A frame that is neither wanted nor referred to need not be decoded.
            decoder.skip_frame = "DEFAULT" if stamp in wanted else "NONREF"
        for frame in stream.decode(packet):
            time = next(counted, math.nan) if counted else _seconds(frame)
            if time in wanted:
                size = size or _size(frame, stream.sample_aspect_ratio, side)
                rgb = scaler.reformat(frame, *size, "rgb24", interpolation="BILINEAR", threads=1)
                pictures[time] = np.rot90(rgb.to_ndarray(), round(frame.rotation / 90))
        if len(pictures) == len(wanted):
            break
    if not pictures:
        raise Unreadable(path, f"no frame near {times.min():.2f} s can be decoded")
    # Some packets hold no picture, such as a repeat, or what precedes a cut's first keyframe.
    decoded = sorted(pictures)
    return np.stack([pictures[decoded[i]] for i in on_screen(np.array(decoded), chosen)])


def _size(frame: Any, pixel_aspect: Fraction | None, short_side: int | None) -> tuple[int, int]:
    """Width and height with square pixels, before any rotation."""
    width, height = frame.width * float(pixel_aspect or 1), frame.height
    scale = short_side / min(width, height) if short_side else 1
    return round(width * scale), round(height * scale)


def _sound(container: Any, path: str | Path, start: float, samples: int, rate: int) -> np.ndarray:
    stream = container.streams.best("audio")
    if stream is None or stream.codec_context is None:
        raise Unreadable(path, "it has no sound")
    lead = 0.2  # a decoder needs a few packets to settle after a seek
    window = start - lead, start + samples / rate
    is_ogg = container.format.name == "ogg"
    frames = _counted_sound(path, *window) if is_ogg else _sought_sound(container, stream, *window)
    wave = np.zeros(samples, np.float32)
    for time, queue in _unbroken(frames):
        block = queue.read()
        first = round((time - start) * rate)  # its place in `wave`
        resampler = av.AudioResampler("fltp", block.layout, rate)
        parts = [part.to_ndarray() for part in resampler.resample(block) + resampler.resample(None)]
        if parts:  # the mean keeps unit gain, which FFmpeg's float downmix does not
            mono = np.concatenate(parts, axis=1).mean(0)
            mono = mono[max(-first, 0) : max(samples - first, 0)]
            wave[max(first, 0) :][: len(mono)] = mono
    return np.nan_to_num(wave).clip(-1, 1)


def _sought_sound(container: Any, stream: Any, start: float, end: float) -> list[Any]:
    frames: list[Any] = []
    for packet in [*_packets(container, stream, start, end), None]:
        try:
            frames += stream.decode(packet)
        except av.InvalidDataError:
            if frames or packet is None:  # but a seek in an MPEG stream can land in mid-packet
                raise
    return frames


def _counted_sound(path: str | Path, start: float, end: float) -> list[Any]:
    """Ogg gives times only to whole pages, and where a page has empty packets, FFmpeg's guesses
    within it are seconds early. So the samples are counted, from a newly opened file."""
    with _opened(path) as container:
        stream = container.streams.best("audio")
        frames = []
        time = float((stream.start_time or 0) * stream.time_base)
        for frame in (frame for packet in _demux(container, stream) for frame in packet.decode()):
            time = max(time, _seconds(frame))
            frame.pts = round(time / frame.time_base)
            time += frame.samples / frame.sample_rate
            if time > start:
                frames.append(frame)
            if time > end + 0.1:  # a resampler looks a little ahead
                break
    return frames


def _unbroken(frames: list[Any]) -> list[tuple[float, Any]]:
    """Audio frames joined until the clock jumps or the format changes, and when each run starts."""
    runs: list[tuple[float, Any]] = []
    expected, kind = -math.inf, None
    for frame in frames:
        time = expected if frame.pts is None else _seconds(frame)
        this_kind = (frame.sample_rate, frame.layout.name, frame.format.name)
        if abs(time - expected) > 0.02 or this_kind != kind:
            runs.append((time, av.AudioFifo()))
            expected, kind = time, this_kind
        frame.pts = None  # or the queue would insist on times that are exact to the sample
        runs[-1][1].write(frame)
        expected += frame.samples / frame.sample_rate
    return [(time, queue) for time, queue in runs if math.isfinite(time) and queue.samples]


def write_video(
    path: str | Path,
    frames: Iterable[np.ndarray],
    fps: float,
    sound: np.ndarray | None = None,
    rate: int = 16000,
    crf: int = 18,
    keyframe_every: int = 250,
    sound_codec: str = "aac",
) -> None:
    """An H.264 MP4 from uint8 RGB [H, W, 3] frames and mono sound in [-1, 1], written atomically.

    A lower `crf` is better and larger.
    """
    with write_atomically(path) as temporary, av.open(str(temporary), "w", "mp4") as container:
        options = {"crf": str(crf), "g": str(keyframe_every), "preset": "fast", "threads": "1"}
        options["x264-params"] = "cpu-independent=1"  # or AVX-512 gives other bytes every time
        video = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        audio: Any = None
        if sound is not None:
            audio = container.add_stream(sound_codec, rate, layout="mono")
        for number, pixels in enumerate(frames):
            if number == 0:
                video.height, video.width = pixels.shape[:2]
                is_odd = video.height % 2 or video.width % 2
                video.pix_fmt = "yuv444p" if is_odd else "yuv420p"
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            picture.pts = number
            container.mux(video.encode(picture))
        container.mux(video.encode())
        if sound is not None:
            block = av.AudioFrame.from_ndarray(np.array([sound], np.float32), "fltp", "mono")
            block.sample_rate, block.pts = rate, 0
            container.mux(audio.encode(block) + audio.encode())
