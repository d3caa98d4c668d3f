"""Packets in, timed frames out. A plain decode from the start defines a video's frames. Every
short cut here is taken only where it gives the same ones."""

import heapq
import math
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from typing import Any

import av
import numpy as np

SLACK = 1e-3  # seconds; Matroska rounds its timestamps to this
_REORDER = 16  # the most frames by which a codec may store a frame early
_FILLER = 19  # bytes; an MPEG-4 packet up to this size may hold no picture
_MPEG4_PICTURE = b"\0\0\1\xb6"  # its start code
# After a seek, these containers give a packet the time that it has when read from the start.
_SEEKABLE = ("mov", "matroska", "avi", "flv", "mpegts")
# Codecs with one frame in each packet, and all codecs that keep nothing from before a keyframe.
_ONE_TO_ONE = {"h264", "hevc", "vp9", "av1", "mpeg1video", "mpeg2video", "mpeg4", "mjpeg"}
_ONE_TO_ONE |= {"prores", "ffv1"}
_RESTARTING = _ONE_TO_ONE | {"vp8", "theora", "h263", "flv1", "msmpeg4v3", "wmv2", "huffyuv"}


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
    stream: Any, packets: Iterable[Any], wanted: Container[float] = ()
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
    for packet in chain(packets, [None]):
        fed.append(seconds(packet, unit) if packet else math.nan)
        is_spare = may_skip and fed[-1] not in wanted
        decoder.skip_frame = "NONREF" if is_spare else "DEFAULT"
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            if has_begun and packet and packet.size > _FILLER:
                raise
            frames = []  # a filler, or what precedes a cut's first keyframe
        for frame in frames:
            has_begun = True
            time = seconds(frame, unit)
            is_reordered = is_reordered or not fed or time != fed.popleft()
            waiting.append(frame)
            heapq.heappush(stamps, time)
        ahead = _REORDER if packet and is_reordered and not wanted else 0
        while len(waiting) > ahead:
            yield heapq.heappop(stamps), waiting.popleft()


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
